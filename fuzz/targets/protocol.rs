//! A data server with any requests, and an origin with any replies, against a model of each.
//!
//! | Bytes | Meaning |
//! |---|---|
//! | 1 | The number of gets that await replies, modulo 4. With none, the stream is of requests. |
//! | 1 each | The lengths of those gets |
//! | 4 | The sizes of the portions in which the stream comes and goes |
//! | 1 | The KiB of filler after the stream, which let a short input have a long payload |
//! | The rest | The stream |

#![no_main]

use std::sync::{LazyLock, Mutex};

use farspan::fuzzing::ProtocolHarness;
use farspan_fuzz::Input;

static HARNESS: LazyLock<Mutex<ProtocolHarness>> =
    LazyLock::new(|| ProtocolHarness::start().into());
/// No request starts with one of these bytes, so the filler that is not a payload ends the stream.
static FILLER: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..256 << 10).map(|at| (6 + at % 241) as u8).collect());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (input, mut harness) = (&mut Input(bytes), HARNESS.lock().unwrap());
    let gets = input.list(4, Input::byte);
    let cuts = std::array::from_fn(|_| input.byte());
    let filler = &FILLER[..input.below(256) << 10];
    let stream = [input.0, filler].concat();
    match gets[..] {
        [] => drop(harness.check_requests(&stream, cuts)),
        _ => harness.check_replies(&gets, &stream, cuts),
    }
});
