//! Seeded mutation fuzzing of the parsers that we wrote. No input may make one panic, hang or run out of memory.
//!
//! A test tries a fixed few hundred inputs. `scripts/fuzz` runs the same tests for longer, under a cap on memory.

mod mutate;
mod targets;

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs};

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

const QUICK_CASES: u64 = 500;
/// No verdict on speed: far longer than any input takes on a loaded machine.
const HANG: Duration = Duration::from_secs(60);

/// Feeds `parse` mutations of `samples`. It returns whether it accepted the input.
pub(crate) fn run(name: &str, samples: &[impl AsRef<[u8]>], parse: impl Fn(&[u8]) -> bool + Send + 'static) {
    let number = |variable| env::var(variable).ok().map(|text| text.parse::<u64>().expect(variable));
    let (seed, seconds) = (number("EBBTIDE_FUZZ_SEED").unwrap_or(1), number("EBBTIDE_FUZZ_SECONDS"));
    // A process that runs out of memory says nothing more, so each input is written down first.
    let last_input = env::var_os("EBBTIDE_FUZZ_DIR").map(|directory| PathBuf::from(directory).join(name));
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
    assert!(samples.iter().all(|sample| parse(sample)), "{name} refuses one of its samples");

    let ((send_input, inputs), (send_verdict, verdicts)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
    std::thread::spawn(move || inputs.iter().try_for_each(|input| send_verdict.send(parse(&input))));
    let (mut random, began) = (ChaCha8Rng::seed_from_u64(seed), Instant::now());
    let (mut cases, mut accepted) = (0, 0);
    while cases < QUICK_CASES || seconds.is_some_and(|seconds| began.elapsed().as_secs() < seconds) {
        let input = mutate::mutation(&mut random, &samples);
        last_input.iter().for_each(|file| fs::write(file, &input).unwrap());
        send_input.send(input.clone()).unwrap();
        match verdicts.recv_timeout(HANG) {
            Ok(verdict) => (cases, accepted) = (cases + 1, accepted + u64::from(verdict)),
            Err(error) => {
                let what = if error == RecvTimeoutError::Timeout { "hangs" } else { "panics" };
                panic!("{name} {what} at case {cases} of seed {seed}, on b\"{}\"", input.escape_ascii());
            }
        }
    }
    println!("{name}: {cases} inputs, {accepted} accepted");
    assert!(0 < accepted && accepted < cases, "{name}'s mutations do not reach both of its outcomes");
    last_input.iter().for_each(|file| fs::remove_file(file).unwrap());
}

/// For a parser whose caller has decoded the bytes.
pub(crate) fn run_on_text(
    name: &str,
    samples: &[impl AsRef<[u8]>],
    parse: impl Fn(&str) -> bool + Send + 'static,
) {
    run(name, samples, move |bytes| parse(&String::from_utf8_lossy(bytes)));
}

#[test]
#[should_panic(expected = "careless panics at case")]
fn a_parser_that_slices_a_character_is_caught() {
    run_on_text("careless", &["ab"], |text| text.len() < 2 || text[1..] == *"b");
}
