//! Slurm's hostlist notation, `n[1-3,7]`. Expansion agrees with `scontrol show hostnames`, and is bounded.
//!
//! Where releases differ we follow the later one: text may follow the last bracket, and an unclosed one is an error.

use std::fmt::Write;

/// Slurm's own limit on one range.
const MAX_RANGE: u64 = 65_536;
pub const MAX_NAMES: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 255;
/// The kernel allows one argument of a command 128 KiB.
pub const MAX_ARGUMENT_BYTES: usize = 120 << 10;
const MAX_TEXT_BYTES: usize = 16 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a hostlist; write names like n1,n2 or n[1-3,7]")]
    Syntax(String),
    #[error("the range [{0}] has over {MAX_RANGE} names, which is more than Slurm allows")]
    LongRange(String),
    #[error("the hostlist is over the limit of {MAX_NAMES} names, {MAX_NAME_BYTES} bytes a name or 16 MiB")]
    TooLarge,
}

struct Range {
    first: u64,
    last: u64,
    width: usize,
}

/// Text, and the bracket group that follows it.
type Part<'a> = (&'a str, Vec<Range>);

pub fn expand(text: &str) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for_each(text, |name| names.push(name.to_owned()))?;
    Ok(names)
}

/// Calls `visit` with each name, after the whole list has been found valid. Returns how many there are.
pub fn for_each(text: &str, mut visit: impl FnMut(&str)) -> Result<usize, Error> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Error::TooLarge);
    }
    let mut total = 0;
    let mut patterns = Vec::new();
    for word in words(text) {
        let (parts, tail) = parse(word)?;
        let size = |ranges: &[Range]| {
            ranges.iter().map(|range| (range.last - range.first + 1) as usize).sum::<usize>()
        };
        total += parts
            .iter()
            .fold(1usize, |count, (_, ranges)| count.saturating_mul(size(ranges)))
            .min(MAX_NAMES + 1);
        let widest = |ranges: &[Range]| {
            ranges.iter().map(|r| r.width.max(r.last.to_string().len())).max().unwrap_or(0)
        };
        let length =
            tail.len() + parts.iter().map(|(text, ranges)| text.len() + widest(ranges)).sum::<usize>();
        if total > MAX_NAMES || length > MAX_NAME_BYTES {
            return Err(Error::TooLarge);
        }
        patterns.push((parts, tail));
    }
    for (parts, tail) in patterns {
        expand_pattern(&parts, tail, &mut visit);
    }
    Ok(total)
}

/// The entries of a list, whose brackets may hold commas too.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let separates = move |c: char| {
        inside = (inside || c == '[') && c != ']';
        !inside && (c == ',' || c.is_whitespace())
    };
    text.split(separates).filter(|word| !word.is_empty())
}

fn parse(word: &str) -> Result<(Vec<Part<'_>>, &str), Error> {
    let syntax = || Error::Syntax(word.chars().take(80).collect());
    let (mut parts, mut rest) = (Vec::new(), word);
    while let Some((text, after)) = rest.split_once('[') {
        let (group, after) = after.split_once(']').ok_or_else(syntax)?;
        let mut ranges = Vec::new();
        for item in group.split(',') {
            let range = parse_range(item).ok_or_else(syntax)?;
            if range.last - range.first >= MAX_RANGE {
                return Err(Error::LongRange(item.chars().take(80).collect()));
            }
            ranges.push(range);
        }
        parts.push((text, ranges));
        rest = after;
    }
    if !parts.is_empty() && rest.contains(']') { Err(syntax()) } else { Ok((parts, rest)) }
}

/// Slurm reads bounds as `strtoul` does, and pads to the length of the lower one's text.
fn parse_range(item: &str) -> Option<Range> {
    let number = |text: &str| {
        let digits = text.trim().strip_prefix('+').unwrap_or(text.trim());
        (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
            .then(|| digits.parse().unwrap_or(u64::MAX))
    };
    let (low, high) = item.split_once('-').unwrap_or((item, ""));
    let first = number(low)?;
    let last = if high.is_empty() { first } else { number(high)? };
    (first <= last).then_some(Range { first, last, width: low.len() })
}

fn expand_pattern(parts: &[Part<'_>], tail: &str, visit: &mut impl FnMut(&str)) {
    let numbers = |(_, ranges): &Part<'_>| -> Vec<(u64, usize)> {
        ranges
            .iter()
            .flat_map(|range| (range.first..=range.last).map(|number| (number, range.width)))
            .collect()
    };
    let groups: Vec<Vec<(u64, usize)>> = parts.iter().map(numbers).collect();
    // Slurm varies the last group fastest, then the first, the second and so on.
    let order: Vec<usize> = (0..groups.len()).map(|at| (at + groups.len() - 1) % groups.len()).collect();
    let mut positions = vec![0; groups.len()];
    let mut name = String::new();
    loop {
        name.clear();
        for ((text, _), (group, position)) in parts.iter().zip(groups.iter().zip(&positions)) {
            let (number, width) = group[*position];
            let _ = write!(name, "{text}{number:0width$}");
        }
        name.push_str(tail);
        visit(&name);
        let carried_out = order.iter().all(|&at| {
            positions[at] = (positions[at] + 1) % groups[at].len();
            positions[at] == 0
        });
        if carried_out {
            return;
        }
    }
}

/// The shortest simple hostlist that expands to `names`, in their order.
pub fn compress<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut groups: Vec<(String, Vec<Range>)> = Vec::new();
    for name in names {
        let name = name.as_ref();
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &name[stem.len()..];
        let Some(number) = digits.parse::<u64>().ok().filter(|_| digits.len() < 19) else {
            groups.push((name.to_owned(), Vec::new()));
            continue;
        };
        let alone = Range { first: number, last: number, width: digits.len() };
        match groups.last_mut().filter(|(known, ranges)| known == stem && !ranges.is_empty()) {
            Some((_, ranges)) => match ranges.last_mut() {
                Some(range) if range.continues_with(number, digits.len()) => range.last = number,
                _ => ranges.push(alone),
            },
            None => groups.push((stem.to_owned(), vec![alone])),
        }
    }
    let show = |&Range { first, last, width }: &Range| match first == last {
        true => format!("{first:0width$}"),
        false => format!("{first:0width$}-{last:0width$}"),
    };
    let word = |(stem, ranges): &(String, Vec<Range>)| match &ranges[..] {
        [] => stem.clone(),
        [only] if only.first == only.last => format!("{stem}{}", show(only)),
        _ => format!("{stem}[{}]", ranges.iter().map(show).collect::<Vec<_>>().join(",")),
    };
    groups.iter().map(word).collect::<Vec<_>>().join(",")
}

impl Range {
    fn continues_with(&self, number: u64, length: usize) -> bool {
        let natural = number.checked_ilog10().map_or(1, |log| log as usize + 1);
        number == self.last + 1 && number - self.first < MAX_RANGE && length == self.width.max(natural)
    }
}

/// The names as few hostlists that each fit in a command's argument, with how many names each has.
pub fn arguments<S: AsRef<str>>(names: &[S]) -> Vec<(String, usize)> {
    let list = compress(names);
    if list.len() <= MAX_ARGUMENT_BYTES {
        return Vec::from_iter((!names.is_empty()).then_some((list, names.len())));
    }
    let (first, second) = names.split_at(names.len() / 2);
    [arguments(first), arguments(second)].concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn cases(table: &str) -> Vec<(&str, &str)> {
        table.lines().map(|line| line.split_once('\t').unwrap()).collect()
    }

    #[test]
    fn expansion_agrees_with_scontrol() {
        let old = cases(include_str!("../../tests/data/slurm/hostlist-22.05.tsv"));
        let new = cases(include_str!("../../tests/data/slurm/hostlist-24.11-differences.tsv"));
        assert!(old.len() > 90);
        for (text, expected) in old {
            let found = expand(text).map_or("ERROR".to_owned(), |names| names.join(","));
            let later = new.iter().find(|case| case.0 == text).map(|case| case.1);
            assert!(found == expected || Some(found.as_str()) == later, "{text}: {found}, not {expected}");
        }
    }

    #[test]
    fn huge_lists_are_refused_before_any_name_is_made() {
        let never = |_: &str| panic!("expanded");
        assert!(matches!(for_each("n[0-99999999999]", never), Err(Error::LongRange(_))));
        assert_eq!(for_each("a1,a[0-9999]b[0-9999]c[0-9999]d[0-9999]e[0-9999]", never), Err(Error::TooLarge));
        assert_eq!(for_each(&format!("{}[1-9]", "n".repeat(300)), never), Err(Error::TooLarge));
    }

    #[test]
    fn runs_are_folded() {
        assert_eq!(
            compress(["a-8", "a-9", "a-10", "a-12", "b", "c01", "c02", "c3"]),
            "a-[8-10,12],b,c[01-02,3]"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn compress_round_trips(runs in prop::collection::vec(("[ab][0-9]?-?", 0u64..120, 1u64..15, 0usize..4), 0..12)) {
            let names: Vec<String> = runs
                .iter()
                .flat_map(|(stem, first, count, width)| (*first..first + count).map(move |n| format!("{stem}{n:0width$}")))
                .collect();
            prop_assert_eq!(expand(&compress(&names)).unwrap(), names);
        }

        #[test]
        fn no_text_panics(text in "[n0-9,\\[\\] +é-]{0,16}") {
            prop_assert!(expand(&text).map_or(true, |names| names.len() <= MAX_NAMES));
        }
    }

    #[test]
    fn only_a_list_that_is_too_long_for_an_argument_is_divided() {
        let names = |step| (0..60_000).step_by(step).map(|index| format!("n{index}")).collect::<Vec<_>>();
        assert_eq!(arguments(&names(1)), [("n[0-59999]".to_owned(), 60_000)]);
        let parts = arguments(&names(2));
        assert!(parts.len() == 2 && parts.iter().all(|(list, _)| list.len() <= MAX_ARGUMENT_BYTES));
        assert_eq!(parts.iter().flat_map(|(list, _)| expand(list).unwrap()).collect::<Vec<_>>(), names(2));
    }
}
