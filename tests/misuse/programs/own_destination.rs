//! Declaring a shared reference to be a destination, which a get would write through.

struct Mine([u8; 1]);

impl AsRef<[u8]> for Mine {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl farspan::Destination<u8> for &Mine {}

fn main() {}
