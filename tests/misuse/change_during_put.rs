//! Changing one that a put is reading, even after forgetting the handle.

pub fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
    let mut buffer = [0];
    world.scope(|scope| {
        std::mem::forget(scope.put(window.at(0, 0)?, &buffer)?);
        buffer[0] = 1;
        Ok(())
    })
}

fn main() {}
