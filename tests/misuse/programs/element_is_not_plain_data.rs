//! An element that is not plain data.

fn misuse(world: &farspan::Team) -> farspan::Result<()> {
    world.allocate::<bool>(1).map(drop)
}

fn main() {}
