//! Small changes to a valid input, of the kinds that break parsers.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

const MAX_BYTES: usize = 64 << 10;

#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "0", "1", "-1", "00", "13", "60", "255", "9999", "65535", "65536", "2147483647", "2147483648", "4294967295",
    "4294967296", "9223372036854775807", "-9223372036854775808", "18446744073709551615", "18446744073709551616",
    "99999999999999999999999999999999999999999", "0.5", "1e308", "1e-308", "1e999", "NaN", "inf", "",
];

#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "[", "]", "{", "}", "(", ")", "$(", "${", "\"", "'", "\\", ",", ";", ":", "|", "=", "-", "+", "*", "/", "%", ".",
    "_", "?", "!", "#", " ", "\t", "\n", "\r", "\0", "é", "\u{feff}", "\u{2003}", "\u{1f30a}", "null", "true",
];

pub(super) fn mutation(random: &mut ChaCha8Rng, samples: &[&[u8]]) -> Vec<u8> {
    let mut bytes = pick(random, samples).to_vec();
    let rounds = *pick(random, &[1, 1, 1, 2, 2, 3, 8]);
    for _ in 0..rounds {
        let piece = span(random, &bytes);
        let place = piece.start..piece.start;
        let (replaced, with) = match random.random_range(0..12) {
            0 => (piece.start..bytes.len().min(piece.start + 1), vec![random.random()]),
            1 => (piece, Vec::new()),
            2 => (piece.start..bytes.len(), Vec::new()),
            3 => (place, bytes[piece].repeat(*pick(random, &[1, 2, 40, 1000]))),
            4 => {
                let other = pick(random, samples);
                (piece, other[span(random, other)].to_vec())
            }
            5 | 6 => (place, pick(random, TOKENS).as_bytes().repeat(*pick(random, &[1, 1, 1, 2, 200, 5000]))),
            7 => (piece, pick(random, TOKENS).as_bytes().to_vec()),
            _ => {
                let first =
                    piece.start + bytes[piece.start..].iter().take_while(|b| !b.is_ascii_digit()).count();
                let digits = bytes[first..].iter().take_while(|b| b.is_ascii_digit()).count();
                (first..first + digits, pick(random, NUMBERS).as_bytes().to_vec())
            }
        };
        bytes.splice(replaced, with);
        bytes.truncate(MAX_BYTES);
    }
    bytes
}

fn pick<'a, T>(random: &mut ChaCha8Rng, choices: &'a [T]) -> &'a T {
    &choices[random.random_range(0..choices.len())]
}

fn span(random: &mut ChaCha8Rng, bytes: &[u8]) -> std::ops::Range<usize> {
    let start = random.random_range(0..=bytes.len());
    let longest = *pick(random, &[2, 8, 200]);
    start..bytes.len().min(start + random.random_range(0..=longest))
}
