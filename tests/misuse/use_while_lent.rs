//! Using a window while its elements are lent.

pub fn misuse(world: &farspan::Team) -> farspan::Result<()> {
    let mut window = world.allocate::<u8>(1)?;
    world.with_local(&mut window, |_| world.put_value(window.at(0, 0)?, 1))?
}

fn main() {}
