//! Sending pages by reference, through a pipe. That spares the sender the kernel's copy, and the
//! pages that it would allocate and clear for it, which are half of the cost of a long send.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags, SpliceFlags};

use crate::boot::prepare_descriptors;
use crate::memory::Span;

/// A user's pipes share 64 MiB by default, so this leaves most of that free with 128 ranks a node.
const PIPE_BYTES: usize = 128 << 10;

/// Its reading and its writing end. It is empty between two calls.
struct Pipe(OwnedFd, OwnedFd);

/// One for all of a process's connections.
#[derive(Default)]
pub(super) struct Splicer(Mutex<Option<Pipe>>);

impl Splicer {
    /// Hands `socket` the pages of what it takes of `bytes`, and returns how much that was. `None`
    /// means that they have to be copied: another thread has the pipe, or the system refuses.
    pub(super) fn send(
        &self,
        socket: BorrowedFd,
        bytes: Span,
        has_more: bool,
    ) -> Option<io::Result<usize>> {
        let mut slot = self.0.try_lock().ok()?;
        let pipe = slot.take().or_else(Pipe::new)?;
        let mut sent = 0;
        while sent < bytes.len() {
            let Some(filled) = pipe.fill(bytes.slice(sent..)) else {
                break;
            };
            match pipe.empty_into(socket, filled, has_more || sent + filled < bytes.len()) {
                Ok(moved) if moved == filled => sent += filled,
                // The pipe is dropped with what is left in it, which the caller offers again.
                Ok(moved) => return Some(Ok(sent + moved)),
                Err(Errno::AGAIN | Errno::INTR) => return Some(Ok(sent)),
                Err(Errno::PERM | Errno::NOSYS | Errno::INVAL) if sent == 0 => return None,
                Err(error) => return Some(Err(error.into())),
            }
        }
        *slot = Some(pipe);
        (sent > 0).then_some(Ok(sent))
    }
}

impl Pipe {
    fn new() -> Option<Self> {
        prepare_descriptors();
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // A user who is over the limit gets pipes of two pages, which are slower than copying.
        pipe::fcntl_setpipe_size(&writer, PIPE_BYTES).ok()?;
        Some(Self(reader, writer))
    }

    /// Takes references to the first pages of `bytes`, and returns how many bytes they hold.
    fn fill(&self, bytes: Span) -> Option<usize> {
        let part = super::io_vector(bytes);
        // SAFETY: a span is readable, and the writing end of a pipe only reads. The kernel keeps
        // the pages alive for as long as it refers to them.
        let filled =
            unsafe { libc::vmsplice(self.1.as_raw_fd(), &part, 1, libc::SPLICE_F_NONBLOCK) };
        usize::try_from(filled).ok().filter(|&filled| filled > 0)
    }

    /// `splice` has no `MSG_NOSIGNAL`, and a C program would die of the signal without a word.
    fn empty_into(&self, socket: BorrowedFd, bytes: usize, has_more: bool) -> Result<usize, Errno> {
        let mut flags = SpliceFlags::NONBLOCK;
        flags.set(SpliceFlags::MORE, has_more);
        let (mut sigpipe, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: `sigemptyset` initializes the first set, and `pthread_sigmask` the second.
        unsafe {
            libc::sigemptyset(sigpipe.as_mut_ptr());
            libc::sigaddset(sigpipe.as_mut_ptr(), libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, sigpipe.as_ptr(), before.as_mut_ptr());
            let moved = pipe::splice(&self.0, None, socket, None, bytes, flags);
            if moved != Ok(bytes) {
                libc::sigtimedwait(sigpipe.as_ptr(), null_mut(), &std::mem::zeroed());
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::Read;
    use std::net::{Shutdown, TcpStream};
    use std::os::fd::AsFd;

    use super::super::tests::connection;
    use super::*;

    /// Whether the system allows it at all, which some containers do not. If not, nothing is sent.
    fn is_allowed() -> bool {
        // SAFETY: with no parts and no descriptor it touches nothing.
        unsafe { libc::vmsplice(-1, std::ptr::null(), 0, 0) };
        let is_allowed = io::Error::last_os_error().raw_os_error() == Some(libc::EBADF);
        let (sender, _receiver) = connection();
        let sent = Splicer::default().send(sender.as_fd(), [0; 8][..].into(), false);
        assert!(sent.is_some() || !is_allowed);
        sent.is_some()
    }

    #[test]
    fn what_a_full_socket_leaves_reaches_no_other() {
        if !is_allowed() {
            return;
        }
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..1 << 20).map(|_| rng.u8(..)).collect();
        let (splicer, bytes) = (Splicer::default(), &bytes[3..]);
        let fill = |(sender, receiver): (TcpStream, TcpStream)| {
            let mut expected = Vec::new();
            while expected.len() % bytes.len() == 0 {
                let sent = splicer.send(sender.as_fd(), bytes.into(), false);
                let sent = sent.expect("the system allows it").unwrap();
                expected.extend(&bytes[..sent]);
                if sent == 0 {
                    break;
                }
            }
            (sender, receiver, expected)
        };
        for (sender, mut receiver, expected) in [connection(), connection()].map(fill) {
            sender.shutdown(Shutdown::Write).unwrap();
            let mut received = Vec::new();
            receiver.read_to_end(&mut received).unwrap();
            assert!(!expected.is_empty() && received == expected);
        }
    }

    #[test]
    fn a_refusal_asks_for_a_copy() {
        let (splicer, (sender, _receiver)) = (Splicer::default(), connection());
        // Nothing can be spliced into an event descriptor.
        let refusing = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC).unwrap();
        let bytes = Span::from(&[7; 8][..]);
        assert!(splicer.send(refusing.as_fd(), bytes, false).is_none());
        let sent = splicer.send(sender.as_fd(), bytes.slice(..5), false);
        assert_eq!(sent.map(io::Result::unwrap), is_allowed().then_some(5));
    }

    #[test]
    fn a_closed_socket_raises_no_signal() {
        thread_local!(static SIGNALS: Cell<u32> = const { Cell::new(0) });
        extern "C" fn count(_: libc::c_int) {
            SIGNALS.set(SIGNALS.get() + 1);
        }
        if !is_allowed() {
            return;
        }
        // SAFETY: the handler only changes a thread's own counter.
        unsafe { libc::signal(libc::SIGPIPE, count as extern "C" fn(_) as usize) };
        let (sender, _receiver) = connection();
        sender.shutdown(Shutdown::Write).unwrap();
        let sent = Splicer::default().send(sender.as_fd(), [0; 8][..].into(), false);
        assert_eq!(sent.unwrap().unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        assert_eq!(SIGNALS.get(), 0);
        // The signal is not left blocked.
        rustix::io::write(&sender, &[0]).unwrap_err();
        assert_eq!(SIGNALS.get(), 1);
    }
}
