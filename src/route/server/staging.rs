//! Streaming a payload that is in device memory.

use std::io;

use super::framing::{Framing, UNBUFFERED_BYTES, portion};
use crate::memory::Span;
use crate::route::device::Stage;

impl Framing {
    /// [`emit`](Self::emit) for a source in device memory.
    pub(super) fn emit_staged(&mut self, stage: &Stage, position: &mut usize) -> io::Result<bool> {
        while *position < stage.bytes() {
            let send = |packed: Span| -> io::Result<usize> {
                if packed.len() >= UNBUFFERED_BYTES {
                    return self.send(packed, Default::default());
                }
                self.make_room(packed.len())?;
                let bytes = packed.len().min(self.outbox.room());
                self.outbox.fill(bytes, |room| _ = room.copy_from(packed));
                Ok(bytes)
            };
            let sent = stage.read(*position, send).map_err(io::Error::other)?;
            self.awaits_device |= sent.is_none();
            match sent.transpose()? {
                None | Some(0) => return Ok(false),
                Some(bytes) => *position += bytes,
            }
        }
        stage.release_buffers();
        Ok(true)
    }

    /// [`absorb`](Self::absorb) for a destination in device memory.
    pub(super) fn absorb_staged(
        &mut self,
        stage: &Stage,
        position: &mut usize,
    ) -> io::Result<bool> {
        while *position < stage.bytes() {
            let buffered = self.inbox.bytes();
            let bytes = portion(stage.bytes() - *position, buffered.len());
            if bytes == 0 {
                if self.receive()? {
                    continue;
                }
                return stage.flush().map(|()| false).map_err(io::Error::other);
            }
            let fill = |room: Span| _ = room.copy_from(buffered.into());
            let taken = stage
                .write(*position, bytes, fill)
                .map_err(io::Error::other)?;
            if taken == 0 {
                self.awaits_device = true;
                return Ok(false);
            }
            self.inbox.consume(taken);
            *position += taken;
        }
        let is_complete = stage.flush().and_then(|()| stage.is_complete());
        let is_complete = is_complete.map_err(io::Error::other)?;
        self.awaits_device |= !is_complete;
        self.moved |= is_complete;
        Ok(is_complete)
    }
}
