//! Lending a handle's operations a buffer that the handle does not own.

fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
    let mut other = [0];
    let handle = world.start((), |scope, ()| scope.get(window.at(0, 0)?, &mut other).map(drop))?;
    std::mem::forget(handle);
    Ok(())
}

fn main() {}
