//! Accumulates and reductions do not depend on the floating-point mode of any thread.

use std::ffi::c_int;
use std::hint::black_box;

use farspan::{Op, Result, Team};

const NEAREST: c_int = 0;
const UPWARD: c_int = if cfg!(target_arch = "x86_64") {
    0x800
} else {
    0x40_0000
};

#[link(name = "m")]
unsafe extern "C" {
    fn fesetround(mode: c_int) -> c_int;
}

fn round(mode: c_int) {
    // SAFETY: the only arithmetic of this test's in the other mode is on opaque values.
    assert_eq!(unsafe { fesetround(mode) }, 0);
}

/// Each target's thread rounds upward, and may serve the requests while it waits.
pub fn the_programs_mode_changes_no_bit(world: &Team) -> Result<()> {
    const LEN: usize = 100;
    const TINY: f64 = 1e-30;
    let mut window = world.allocate::<f64>(LEN)?;
    world.with_local(&mut window, |own| own.fill(1.0))?;
    round(UPWARD);
    let every_other = farspan::Layout::new(0, [LEN / 2], [2])?;
    for target in 0..world.size() {
        world.accumulate(window.at(target, 3)?, 1.0, &[TINY])?;
        world.accumulate(window.at(target, ..)?, 1.0, &[TINY; LEN])?;
        world.accumulate(window.at(target, &every_other)?, 1.0, &[TINY; LEN / 2])?;
        world.accumulate(window.at(target, &[9, 4][..])?, 1.0, &[TINY; 2])?;
    }
    let own = if world.rank() == 0 { 1.0 } else { TINY };
    let mut sums = [vec![own], vec![own; 10_000]];
    for sums in &mut sums {
        world.all_reduce_in_place(Op::Sum, sums)?;
    }
    world.barrier()?;
    let still_upward = black_box(black_box(1.0) + black_box(TINY)) > 1.0;
    round(NEAREST);

    assert!(still_upward, "the program's mode was changed");
    assert!(sums.concat().iter().all(|&sum| sum == 1.0));
    world.with_local(&mut window, |own| assert_eq!(own, [1.0; LEN]))
}
