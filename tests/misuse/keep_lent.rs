//! Keeping the lent elements.

pub fn misuse(world: &farspan::Team) -> farspan::Result<()> {
    let mut window = world.allocate::<u8>(1)?;
    let mut kept = None;
    world.with_local(&mut window, |own| kept = Some(own))
}

fn main() {}
