//! Giving a handle a borrowed buffer, which could be freed after the handle was forgotten.

fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
    let mut buffer = [0];
    std::mem::forget(world.start_get(window.at(0, 0)?, &mut buffer)?);
    Ok(())
}

fn main() {}
