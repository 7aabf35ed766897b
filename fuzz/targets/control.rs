//! The control service with any bytes: its handshake and its calls over loopback TCP, and the
//! messages of the debugging tools that travel in those calls.
//!
//! The first byte chooses the reader. For a connection, the second says how the rest is cut.

#![no_main]

use farspan::fuzzing::*;
use farspan_fuzz::Input;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let (reader, cut) = (input.below(16), input.byte());
    match reader {
        0 | 1 => check_false_caller(input.0, cut, reader == 1),
        2 => check_false_listener(input.0, cut),
        3 => check_calls(input.0, cut),
        4..8 => check_answers(input.0, cut, reader - 4),
        8..12 => check_query(input.0),
        12 => check_timeline(input.0),
        _ => check_hang_report(&input.list(6, |input| {
            let len = input.below(256).min(input.0.len());
            input.0.split_off(..len).unwrap()
        })),
    }
});
