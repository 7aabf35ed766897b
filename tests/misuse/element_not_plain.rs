//! An element that is not plain data.

pub fn misuse(world: &farspan::Team) -> farspan::Result<()> {
    world.allocate::<bool>(1).map(drop)
}

fn main() {}
