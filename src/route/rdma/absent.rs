//! The direct route in a build without the `rdma` feature. No value of these types exists.

use std::io::Result;
use std::sync::Arc;

use super::{Mode, Transfer};
use crate::boot::{Boot, Topology};
use crate::memory::{Arena, Segment, Waiter};
use crate::{Error, Link, Options, Rdma};

pub(crate) enum Adapter {}

pub(super) enum Direct {}

impl Adapter {
    pub(crate) fn start(
        _: &Arc<dyn Boot>,
        _: &Topology,
        _: &Arc<Arena>,
        _: Waiter,
        options: &Options,
    ) -> crate::Result<Option<Arc<Self>>> {
        let setting = match (options.rdma, options.link) {
            (Rdma::Require, _) => "FARSPAN_RDMA=require",
            (_, Link::Verbs) => "FARSPAN_LINK=verbs",
            _ => return Ok(None),
        };
        Err(Error::Start(format!(
            "{setting} needs a build with `--features rdma`"
        )))
    }
}

impl Direct {
    pub(super) fn connect(adapter: &Arc<Adapter>, _: &Waiter, _: usize) -> Result<Self> {
        match **adapter {}
    }

    pub(super) unsafe fn transfer(
        &self,
        _: &Waiter,
        _: u64,
        _: &Transfer,
        _: Mode,
    ) -> Result<usize> {
        match *self {}
    }
}

macro_rules! uncallable {
    ($type:ty: $(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        impl $type {
            $(pub(crate) fn $name(&self, $(_: $argument),*) -> $result {
                match *self {}
            })*
        }
    };
}

uncallable! { Adapter:
    fn port() -> (String, u8, u8);
    fn takes(&Transfer, Mode) -> bool;
    fn offer(&Segment, bool) -> ();
    fn expose(&mut Segment) -> Result<()>;
    fn withdraw(u32) -> Result<()>;
    fn stop() -> ();
}

uncallable! { Direct:
    fn is_idle() -> bool;
    fn test(u64) -> Result<bool>;
    fn wait(&Waiter, u64) -> Result<()>;
    fn settle(&Waiter) -> Result<()>;
    fn start_fence(&Waiter) -> Result<bool>;
    fn finish_fence(&Waiter) -> Result<()>;
}
