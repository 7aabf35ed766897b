//! The bytes that observers send each other. Both ends have proved to be ranks of one job, and so
//! of one protocol version. A faulty rank may still send anything, so every read can fail.

use std::io;

use bytemuck::{Pod, pod_read_unaligned};

#[derive(Default)]
pub(super) struct Writer(pub(super) Vec<u8>);

impl Writer {
    #[inline]
    pub(super) fn put<T: Pod>(&mut self, value: T) -> &mut Self {
        self.0.extend_from_slice(bytemuck::bytes_of(&value));
        self
    }

    #[inline]
    pub(super) fn list<T: Pod>(&mut self, values: &[T]) -> &mut Self {
        self.put(values.len());
        if !values.is_empty() {
            self.0.extend_from_slice(bytemuck::cast_slice(values));
        }
        self
    }

    pub(super) fn text(&mut self, text: &str) -> &mut Self {
        self.list(text.as_bytes())
    }
}

pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl Reader<'_> {
    #[inline]
    pub(super) fn take<T: Pod>(&mut self) -> Option<T> {
        self.0.split_off(..size_of::<T>()).map(pod_read_unaligned)
    }

    /// It allocates only once it has found all the values, since the count may be anything.
    #[inline]
    pub(super) fn list<T: Pod>(&mut self) -> Option<Vec<T>> {
        let len = self.take::<usize>()?.checked_mul(size_of::<T>())?;
        if len == 0 {
            return Some(Vec::new());
        }
        let values = self.0.split_off(..len)?.chunks_exact(size_of::<T>());
        Some(values.map(pod_read_unaligned).collect())
    }

    pub(super) fn text(&mut self) -> Option<String> {
        Some(String::from_utf8_lossy(&self.list()?).into_owned())
    }
}

/// The error for an answer that cannot be read.
pub(super) fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "what it sent is malformed")
}
