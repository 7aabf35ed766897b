//! The bytes that observers send each other. Both ends have proved to be ranks of one job, and so
//! of one protocol version.

use bytemuck::Pod;

#[derive(Default)]
pub(super) struct Writer(pub(super) Vec<u8>);

impl Writer {
    pub(super) fn put<T: Pod>(&mut self, value: T) -> &mut Self {
        self.0.extend_from_slice(bytemuck::bytes_of(&value));
        self
    }

    pub(super) fn list<T: Pod>(&mut self, values: &[T]) -> &mut Self {
        self.put(values.len());
        self.0.extend_from_slice(bytemuck::cast_slice(values));
        self
    }

    pub(super) fn text(&mut self, text: &str) -> &mut Self {
        self.list(text.as_bytes())
    }
}

pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count).expect("a whole message")
    }

    pub(super) fn take<T: Pod>(&mut self) -> T {
        bytemuck::pod_read_unaligned(self.bytes(size_of::<T>()))
    }

    pub(super) fn list<T: Pod>(&mut self) -> Vec<T> {
        let mut values = vec![T::zeroed(); self.take()];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        bytes.copy_from_slice(self.bytes(bytes.len()));
        values
    }

    pub(super) fn text(&mut self) -> String {
        String::from_utf8_lossy(&self.list()).into_owned()
    }
}
