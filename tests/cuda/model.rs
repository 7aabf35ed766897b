//! Random shapes between every mix of memory, against a model that moves one element at a time.

use farspan::cuda::{DeviceBuffer, DeviceWindow, Gpu, Stream};
use farspan::{
    Blocks, Complex32, Complex64, Destination, Element, Part, Remote, Result, Selection, Team,
    Window, bf16, f16,
};
use fastrand::Rng;

use crate::support::layouts::{LEN, elements, permuted_layout, random_layout};
use crate::{assert_same, contents};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Put,
    Get,
    Accumulate,
}

/// The windows of the next rank, which no other rank touches, and what they should hold.
struct Check<'a, T> {
    gpu: &'a Gpu,
    stream: Stream,
    windows: (Window<T>, DeviceWindow<T>),
    models: [Vec<T>; 2],
    buffer: DeviceBuffer<T>,
    rng: Rng,
    make: fn(u64) -> T,
    multiply_add: fn(T, T, T) -> T,
}

fn issue<T: Element>(
    world: &Team,
    (verb, blocks): (Verb, bool),
    remote: Remote<T>,
    scale: T,
    local: impl Destination<T>,
) -> Result<()> {
    match (verb, blocks) {
        (Verb::Put, true) => world.put(remote, local),
        (Verb::Get, true) => world.get(remote, local),
        (Verb::Accumulate, true) => world.accumulate(remote, scale, local),
        (Verb::Put, false) => world.scope(|scope| scope.put(remote, local).map(drop)),
        (Verb::Get, false) => world.scope(|scope| scope.get(remote, local).map(drop)),
        (Verb::Accumulate, false) => {
            world.scope(|scope| scope.accumulate(remote, scale, local).map(drop))
        }
    }
}

impl<T: Element> Check<'_, T> {
    /// `pairs` are the remote and the local index of each element, in order.
    fn operate(&mut self, far: Selection, near: Selection, pairs: &[(usize, usize)]) -> Result<()> {
        let (world, rng) = (self.gpu.team(), &mut self.rng);
        let (peer, scale) = ((world.rank() + 1) % world.size(), (self.make)(rng.u64(..)));
        let (far_on_device, near_on_device) =
            [(true, true), (true, true), (true, false), (false, true)][rng.usize(..4)];
        let verb = [Verb::Put, Verb::Get, Verb::Accumulate][rng.usize(..3)];
        let salt = rng.u64(..) | 1;
        let mut local: Vec<T> = (0..LEN as u64)
            .map(|at| (self.make)(at.wrapping_mul(salt) >> 7))
            .collect();
        let (mut expected, model) = (local.clone(), &mut self.models[usize::from(far_on_device)]);
        for &(far, near) in pairs {
            match verb {
                Verb::Put => model[far] = local[near],
                Verb::Get => expected[near] = model[far],
                Verb::Accumulate => {
                    model[far] = (self.multiply_add)(scale, local[near], model[far])
                }
            }
        }
        let at = |selection| match far_on_device {
            true => self.windows.1.at(peer, selection),
            false => self.windows.0.at(peer, selection),
        };
        let (remote, blocks, on_stream) = (
            at(far)?,
            rng.bool(),
            far_on_device && near_on_device && rng.bool(),
        );
        let what = format!(
            "{verb:?} {far:?} (device: {far_on_device}), {near:?} (device: {near_on_device}), stream: {on_stream}"
        );
        if near_on_device {
            self.gpu.upload(self.buffer.as_slice(), &local)?;
            let part = Part::new(self.buffer.as_slice(), near);
            match verb {
                _ if !on_stream => issue(world, (verb, blocks), remote, scale, part)?,
                Verb::Put => self.stream.put(remote, part)?,
                Verb::Get => self.stream.get(remote, part)?,
                Verb::Accumulate => self.stream.accumulate(remote, scale, part)?,
            }
            if on_stream {
                self.stream.synchronize()?;
            }
            local = contents(self.gpu, self.buffer.as_slice())?;
        } else {
            issue(
                world,
                (verb, blocks),
                remote,
                scale,
                Part::new(&mut local, near),
            )?;
        }
        assert_same(&local, &expected, &what);
        // No fence comes between, so this also checks the order.
        world.get(at((..).into())?, &mut local)?;
        assert_same(&local, model, &what);
        Ok(())
    }

    fn layouts(&mut self) -> Result<()> {
        let rng = &mut self.rng;
        // Rows of whole words take wider kernels than others.
        let row = [rng.usize(..40), 8 * rng.usize(1..6), rng.usize(130..300)][rng.usize(..3)];
        let mut shape: Vec<_> = (0..rng.usize(..4))
            .map(|_| rng.usize(1..if row > 40 { 3 } else { 5 }))
            .collect();
        shape.push(row);
        let is_aligned = rng.u8(..3) == 0;
        let [far, near] = [(); 2].map(|()| match rng.u8(..4) {
            _ if is_aligned => {
                let (mut strides, mut next) = (vec![0; shape.len()], 1);
                for (stride, count) in strides.iter_mut().zip(&shape).rev() {
                    (*stride, next) = (next as isize, (next * count).next_multiple_of(16));
                }
                farspan::Layout::new(16 * rng.usize(..9), &shape, strides).unwrap()
            }
            0 if row != 0 => permuted_layout(rng, &shape),
            _ => random_layout(rng, &shape),
        });
        let pairs: Vec<_> = elements(&far).into_iter().zip(elements(&near)).collect();
        self.operate((&far).into(), (&near).into(), &pairs)
    }

    fn lists(&mut self) -> Result<()> {
        let rng = &mut self.rng;
        // One kernel takes 248 pieces.
        let (len, count) = (
            rng.usize(1..10),
            [rng.usize(..20), rng.usize(240..520)][rng.usize(..2)],
        );
        let [far, near] = [(); 2].map(|()| {
            let mut apart: Vec<_> = (0..LEN / len).map(|block| block * len).collect();
            rng.shuffle(&mut apart);
            match rng.bool() {
                true => apart[..count].to_vec(),
                false => (0..count).map(|_| rng.usize(..300)).collect(),
            }
        });
        let all = |starts: &[usize]| {
            starts
                .iter()
                .flat_map(|&start| start..start + len)
                .collect::<Vec<_>>()
        };
        let (listed, packed) = (
            |starts| Selection::from(Blocks::new(starts, len)),
            3..3 + len * count,
        );
        let (far, near) = match rng.u8(..3) {
            0 => ((listed(&far), all(&far)), (listed(&near), all(&near))),
            1 => (
                (listed(&far), all(&far)),
                (packed.clone().into(), packed.collect()),
            ),
            _ => (
                (packed.clone().into(), packed.collect()),
                (listed(&near), all(&near)),
            ),
        };
        self.operate(
            far.0,
            near.0,
            &far.1.into_iter().zip(near.1).collect::<Vec<_>>(),
        )
    }
}

fn check<T: Element>(gpu: &Gpu, make: fn(u64) -> T, multiply_add: fn(T, T, T) -> T) -> Result<()> {
    let mut check = Check {
        gpu,
        stream: gpu.stream()?,
        windows: (gpu.team().allocate(LEN)?, gpu.allocate(LEN)?),
        models: [(); 2].map(|()| vec![T::default(); LEN]),
        buffer: gpu.buffer(LEN)?,
        rng: Rng::with_seed((gpu.team().rank() as u64) << 8 | u64::from(T::TYPE.code())),
        make,
        multiply_add,
    };
    (0..48).try_for_each(|turn| {
        if turn % 4 == 0 {
            check.lists()
        } else {
            check.layouts()
        }
    })
}

pub fn random_shapes_match_the_model(world: &Team) -> Result<()> {
    fn real(bits: u64) -> f32 {
        (bits % 4001) as f32 / 1000.0 - 2.0
    }
    let gpu = &Gpu::new(world)?;
    macro_rules! integers {
        ($($type:ty),*) => {$(
            check(gpu, |bits| bits as $type, |scale, src, dst| dst.wrapping_add(scale.wrapping_mul(src)))?;
        )*};
    }
    integers!(u8, i16, i32, u64);
    macro_rules! halves {
        ($($type:ident),*) => {$(
            check(gpu, |bits| $type::from_f32(real(bits)), |scale, src, dst| {
                $type::from_f32(dst.to_f32() + scale.to_f32() * src.to_f32())
            })?;
        )*};
    }
    halves!(f16, bf16);
    macro_rules! floats {
        ($($make:expr),*) => {$(check(gpu, $make, |scale, src, dst| dst + scale * src)?;)*};
    }
    floats!(
        real,
        |bits| f64::from(real(bits)) / 3.0,
        |bits| Complex32::new(real(bits), real(bits >> 13)),
        |bits| Complex64::new(real(bits).into(), f64::from(real(bits >> 13)) / 3.0)
    );
    Ok(())
}
