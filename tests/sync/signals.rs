//! Signals, waiting on words, and contexts.

use farspan::{Atomic, Compare, Layout, Result, Signal, Team};

/// Around a ring, with payloads from none to several buffers' worth.
pub fn a_signal_follows_its_payload(world: &Team) -> Result<()> {
    const LEN: usize = 40_000;
    let (data, flags) = (world.allocate::<u64>(LEN)?, world.allocate::<u64>(1)?);
    let next = (world.rank() + 1) % world.size();
    let shapes = [
        Layout::packed(0, [0])?,
        Layout::packed(7, [1])?,
        Layout::packed(0, [LEN])?,
        Layout::new(1, [900, 3], [11, 1])?,
        Layout::new(0, [3, 9000], [12_000, 1])?,
    ];
    let mut round = 0;
    for layout in &shapes {
        for (adds, blocks) in [(false, true), (true, true), (false, false), (true, false)] {
            round += 1;
            let (to, word) = (data.at(next, layout)?, flags.at(next, 0)?);
            let signal = if round % 3 == 0 {
                Signal::Set(round)
            } else {
                Signal::Add(1)
            };
            // An accumulate adds 1 to what the put before it left.
            let values = vec![if adds { 1 } else { round }; layout.len()];
            match (adds, blocks) {
                (false, true) => world.put_signal(to, &values, word, signal)?,
                (true, true) => world.accumulate_signal(to, 1, &values, word, signal)?,
                (false, false) => {
                    world.scope(|scope| scope.put_signal(to, &values, word, signal).map(drop))?
                }
                (true, false) => world.scope(|scope| {
                    scope
                        .accumulate_signal(to, 1, &values, word, signal)
                        .map(drop)
                })?,
            }
            assert_eq!(world.wait_until(&flags, 0, Compare::Ge, round)?, round);
            let mut seen = vec![0; layout.len()];
            world.get(data.at(world.rank(), layout)?, &mut seen)?;
            assert!(seen == vec![round; layout.len()], "round {round}");
            world.sync()?;
        }
    }
    Ok(())
}

pub fn a_small_signalled_write_is_one_message(world: &Team) -> Result<()> {
    let window = world.allocate::<u64>(17)?;
    let next = (world.rank() + 1) % world.size();
    let far = world.node_of(next)? != world.node_of(world.rank())?;
    let (word, values, signal) = (window.at(next, 16)?, [5; 8], Signal::Add(1));
    // Opens the connection.
    world.fetch_add(word, 0)?;
    for layout in [Layout::packed(0, [8])?, Layout::new(0, [4, 2], [4, 1])?] {
        let to = window.at(next, &layout)?;
        let writes: [&dyn Fn() -> Result<()>; 3] = [
            &|| world.put_signal(to, &values, word, signal),
            &|| world.accumulate_signal(to, 1, &values, word, signal),
            &|| world.scope(|scope| scope.put_signal(to, &values, word, signal).map(drop)),
        ];
        for write in writes {
            // An endpoint that is full of earlier writes would send this one later.
            world.fence(next)?;
            let before = world.stats();
            write()?;
            let after = world.stats();
            let messages = after.messages - before.messages;
            assert!(messages == far.into() || !crate::support::counts_messages());
            assert_eq!(after.rdma, before.rdma);
        }
    }
    world.wait_until(&window, 16, Compare::Eq, 6).map(drop)
}

pub fn watches_match_the_model(world: &Team) -> Result<()> {
    let window = world.allocate::<i16>(7)?;
    let words = [-2, 0, 1, 1, 5, 1];
    world.put(window.at(world.rank(), 1..)?, &words)?;
    let comparisons = [
        (Compare::Eq, i16::eq as fn(&i16, &i16) -> bool),
        (Compare::Ne, i16::ne),
        (Compare::Gt, i16::gt),
        (Compare::Ge, i16::ge),
        (Compare::Lt, i16::lt),
        (Compare::Le, i16::le),
    ];
    for (compare, holds) in comparisons {
        for values in [None, Some([-2, 1, 1, 0, 9, 1]), Some(words)] {
            for skipped in [
                [false; 6],
                [false, true, false, false, true, false],
                [true; 6],
            ] {
                let mut watch = world.watch(&window, 1.., compare, 1)?.skipping(&skipped)?;
                if let Some(values) = &values {
                    watch = watch.against(values)?;
                }
                let watched: Vec<usize> = (0..6).filter(|&at| !skipped[at]).collect();
                let mut satisfied = watched.clone();
                satisfied.retain(|&at| holds(&words[at], &values.map_or(1, |values| values[at])));

                assert_eq!(watch.test_some()?, satisfied);
                assert_eq!(watch.test_all()?, satisfied == watched);
                let found = (0..100).filter_map(|_| watch.test_any().unwrap());
                assert!(
                    found
                        .collect::<std::collections::BTreeSet<_>>()
                        .iter()
                        .eq(&satisfied)
                );
                if satisfied == watched {
                    watch.wait_all()?;
                }
                if !satisfied.is_empty() || watched.is_empty() {
                    assert_eq!(watch.wait_some()?, satisfied);
                    assert!(
                        watch
                            .wait_any()?
                            .map_or(watched.is_empty(), |at| satisfied.contains(&at))
                    );
                }
            }
        }
    }
    Ok(())
}

/// Rank 0 is asleep by the time that the words change, by atomics and by plain puts.
pub fn waits_end_when_words_change(world: &Team) -> Result<()> {
    let window = world.allocate::<u32>(world.size())?;
    let word = window.at(0, world.rank())?;
    if world.rank() > 0 {
        std::thread::sleep(std::time::Duration::from_millis(5));
        if world.rank().is_multiple_of(2) {
            world.atomic(word, Atomic::Set(1))?
        } else {
            world.put_value(word, 1)?
        }
        return world.barrier();
    }
    let mut arrived = vec![false; world.size() - 1];
    let watch = world.watch(&window, 1.., Compare::Eq, 1)?;
    while let Some(index) = watch.skipping(&arrived)?.wait_any()? {
        arrived[index] = true;
    }
    assert!(watch.test_all()? && arrived.iter().all(|&arrived| arrived));
    world.barrier()
}

pub fn contexts_are_independent(world: &Team) -> Result<()> {
    let window = world.allocate::<u64>(2)?;
    let next = (world.rank() + 1) % world.size();
    let (first, second) = (world.new_context(), world.new_context());
    first.accumulate(window.at(next, 0)?, 1, &[1])?;
    let before = world.stats();
    second.fence_all()?;
    world.fence_all()?;
    assert_eq!(
        world.stats(),
        before,
        "a fence on one context leaves the others alone"
    );

    std::thread::scope(|threads| {
        for context in [first, second] {
            let word = window.at(next, 1).unwrap();
            threads
                .spawn(move || (0..100).for_each(|_| context.accumulate(word, 1, &[1]).unwrap()));
        }
    });
    // Dropping the contexts has completed their writes; a sync completes nothing.
    world.sync()?;
    let mut own = [0; 2];
    world.get(window.at(world.rank(), ..)?, &mut own)?;
    assert_eq!(own, [1, 200]);
    Ok(())
}
