//! Reading a buffer that a get is filling.

pub fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
    let mut buffer = [0];
    world.scope(|scope| {
        scope.get(window.at(0, 0)?, &mut buffer)?;
        println!("{}", buffer[0]);
        Ok(())
    })
}

fn main() {}
