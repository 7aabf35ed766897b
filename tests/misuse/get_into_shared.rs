//! A get into a shared reference.

pub fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
    world.get(window.at(0, 0)?, &[0])
}

fn main() {}
