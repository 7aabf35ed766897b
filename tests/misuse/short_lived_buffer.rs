//! A buffer that dies before the scope has drained.

pub fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
    world.scope(|scope| {
        let mut buffer = [0];
        scope.get(window.at(0, 0)?, &mut buffer).map(drop)
    })
}

fn main() {}
