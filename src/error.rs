//! The one error type.

use std::io;

use farspan_strided::LayoutError;

/// The result of a farspan call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A call that is refused for its arguments has written nothing.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rank that the team does not have.
    #[error("there is no rank {rank} in a team of {size}")]
    #[non_exhaustive]
    BadRank {
        /// The rank that was named.
        rank: usize,
        /// The size of the team.
        size: usize,
    },
    /// A selection that reaches outside a rank's part of a window.
    #[error("out of bounds on rank {rank}: {cause}")]
    #[non_exhaustive]
    OutOfBounds {
        /// The target, as a world rank.
        rank: usize,
        /// What was selected, and what there is.
        cause: LayoutError,
    },
    /// A layout that overflows, or that does not fit the local buffer or the other side.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// The two sides of an operation hold different numbers of elements.
    #[error("the local side has {local} elements but the remote side has {remote}")]
    #[non_exhaustive]
    LengthMismatch {
        /// Elements on the caller's side.
        local: usize,
        /// Elements selected in the window.
        remote: usize,
    },
    /// An accumulate, atomic or signal that does not address whole, aligned elements.
    #[error(
        "misaligned on rank {rank}: byte offset {offset}, the strides and the row length must \
         address whole elements aligned to {alignment} bytes"
    )]
    #[non_exhaustive]
    Misaligned {
        /// The target, as a world rank.
        rank: usize,
        /// The byte offset of the first element.
        offset: usize,
        /// The alignment that the element type needs.
        alignment: usize,
    },
    /// An allocation that a node cannot hold. The text names the sizes.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// A setting with a bad value.
    #[error("{name}={value:?} is not valid: use {expected}")]
    #[non_exhaustive]
    Setting {
        /// The environment variable.
        name: &'static str,
        /// What it held.
        value: String,
        /// The good values.
        expected: String,
    },
    /// An argument that is wrong in a way that no other variant describes.
    #[error("{0}")]
    Invalid(String),
    /// A matrix that has no inverse, or none that its precision can tell. Every member gets it.
    #[error("singular matrix: {0}")]
    Singular(String),
    /// A matrix that must be positive definite and is not, or not within its precision. Every
    /// member gets it.
    #[error("the matrix is not positive definite: {0}")]
    Indefinite(String),
    /// The members of a team did not make the same collective call, or two threads of one member
    /// made calls at once. Every member gets it, and the team's later collectives may too.
    #[error("collective mismatch: {0}")]
    Mismatch(String),
    /// The job could not start.
    #[error("cannot start: {0}")]
    Start(String),
    /// The connection to another node failed. Later operations on it fail too.
    #[error("the connection to {peer} failed: {cause}")]
    #[non_exhaustive]
    Link {
        /// The node and its ranks.
        peer: String,
        /// What happened.
        cause: String,
    },
    /// The GPU or its driver is missing, has refused a call, or has failed. After a failed kernel,
    /// every later call on that GPU fails too.
    #[error("GPU error: {0}")]
    Device(String),
    /// A window, team or context was used after its job had ended.
    #[error("the job has ended")]
    Ended,
    /// The operating system refused a call.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The application's own error: see [`Error::other`].
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps an error or a message of the application's, to return it from [`run`](crate::run).
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(message.into())
    }

    /// For `map_err` on a system call during start-up.
    pub(crate) fn starting<E: Into<io::Error>>(doing: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Start(format!("{doing}: {}", cause.into()))
    }
}

// `main` prints a returned error with `Debug`, and users should get the sentence.
impl std::fmt::Debug for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, formatter)
    }
}
