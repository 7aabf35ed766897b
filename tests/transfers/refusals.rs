//! Bad arguments get a typed error at the caller, and change nothing.

use farspan::raw::{self, Action, AtomicOp, Contents, Rmw, Shape, Transfer, Update};
use farspan::{Atomic, Blocks, Error, Layout, Part, Result, Signal, Team};

macro_rules! refused {
    ($call:expr, $error:pat, $text:expr) => {{
        let error = $call.map(drop).expect_err(stringify!($call));
        assert!(
            matches!(error, $error) && error.to_string().contains($text),
            "{error}"
        );
    }};
}

pub fn bad_arguments_write_nothing(world: &Team) -> Result<()> {
    let mut window = world.allocate::<u64>(100)?;
    let (peer, size) = ((world.rank() + 1) % world.size(), world.size());
    let ones = [1; 10];

    refused!(
        window.at(size, 0),
        Error::BadRank { .. },
        &format!("no rank {size}")
    );
    refused!(
        world.fence(usize::MAX),
        Error::BadRank { .. },
        "in a team of"
    );
    refused!(window.at(peer, 100), Error::OutOfBounds { .. }, "100");
    refused!(
        window.at(peer, 95..101),
        Error::OutOfBounds { .. },
        &format!("rank {peer}")
    );
    refused!(window.at(peer, 101..), Error::OutOfBounds { .. }, "101");
    refused!(window.at(peer, usize::MAX), Error::OutOfBounds { .. }, "");
    refused!(window.at(peer, size..0), Error::Invalid(_), "ends before");
    refused!(
        window.at(peer, &Layout::new(0, [2, 5], [96, 1])?),
        Error::OutOfBounds { .. },
        "101"
    );
    refused!(
        window.at(peer, &[3, 100]),
        Error::OutOfBounds { .. },
        "piece 1"
    );
    // Multiplied by the element size, this index would wrap to 0.
    refused!(
        window.at(peer, &[1 << 61]),
        Error::OutOfBounds { .. },
        "piece 0"
    );
    refused!(
        window.at(peer, Blocks::new(&[0, 0, 0], usize::MAX / 2)),
        Error::Layout(_),
        "overflow"
    );
    let endless = Layout::new(0, [1 << 61], [0])?;
    refused!(
        world.put(window.at(peer, &endless)?, Part::new(&ones, &endless)),
        Error::Layout(_),
        "overflow"
    );

    let ten = window.at(peer, ..10)?;
    refused!(
        world.put(ten, &ones[..9]),
        Error::LengthMismatch { .. },
        "9 elements"
    );
    refused!(
        world.put(ten, Part::new(&ones, 1..11)),
        Error::Layout(_),
        "out of bounds"
    );
    refused!(world.fetch_add(ten, 1), Error::LengthMismatch { .. }, "10");
    refused!(
        world.put_signal(ten, &ones, ten, Signal::Add(1)),
        Error::LengthMismatch { .. },
        "10"
    );
    if size > 1 {
        let elsewhere = window.at(world.rank(), 0)?;
        refused!(
            world.put_signal(ten, &ones, elsewhere, Signal::Add(1)),
            Error::Invalid(_),
            "own rank"
        );
    }
    world.with_local(&mut window, |own| assert_eq!(own, [0; 100]))?;

    // Only untyped callers, such as C programs, can get the alignment wrong.
    let bytes = raw::allocate(world, 64, Contents::Zero)?;
    let (target, local) = (bytes.target(peer)?, ones.as_ptr().cast_mut().cast());
    for (offset, len) in [(4, 8), (0, 12)] {
        let (action, shape) = (
            Action::Accumulate(&Update::add(1_u64)),
            Shape::Contiguous(len),
        );
        // SAFETY: `ones` is long enough, and outlives the transfer.
        let transfer = unsafe { Transfer::from_raw(action, target.at(offset), local, shape, None) };
        refused!(transfer, Error::Misaligned { .. }, "8 bytes");
    }
    let misaligned = Rmw::new(target.at(2), AtomicOp::from(Atomic::Add(1_u32)));
    refused!(misaligned, Error::Misaligned { .. }, "offset 2");
    world.barrier()?;
    // SAFETY: nobody writes these 64 bytes any more.
    assert_eq!(unsafe { bytes.as_ptr().cast::<[u8; 64]>().read() }, [0; 64]);
    Ok(())
}
