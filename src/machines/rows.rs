//! Look-up in a sorted CSV file that is built into the program. Only the row that is asked for is read.

/// Lines in byte order, each ended by a newline. Comments begin with `#`, so they sort first.
#[derive(Clone, Copy)]
pub(super) struct Rows(pub &'static str);

impl Rows {
    /// The rows that begin with `prefix`.
    pub fn starting_with(self, prefix: &str) -> impl Iterator<Item = &'static str> {
        let bytes = self.0.as_bytes();
        let is_newline = |byte: &u8| *byte == b'\n';
        // Both bounds are starts of lines.
        let (mut low, mut high) = (0, bytes.len());
        while low < high {
            let middle = low + (high - low) / 2;
            let start = bytes[..middle].iter().rposition(is_newline).map_or(0, |at| at + 1);
            let end = bytes[middle..].iter().position(is_newline).map_or(bytes.len(), |at| middle + at + 1);
            if &bytes[start..end] < prefix.as_bytes() { low = end } else { high = start }
        }
        self.0[low..].lines().take_while(move |row| row.starts_with(prefix) && !row.starts_with('#'))
    }

    /// The fields that follow `key`, which is the first fields of a row.
    pub fn get<const N: usize>(self, key: &[&str]) -> Option<[&'static str; N]> {
        if key.iter().any(|field| field.contains(',')) {
            return None;
        }
        let prefix = key.join(",") + ",";
        let mut fields = self.starting_with(&prefix).next()?[prefix.len()..].split(',');
        Some([(); N].map(|()| fields.next().unwrap_or_default()))
    }

    pub fn all(self) -> impl Iterator<Item = &'static str> {
        self.0.lines().filter(|row| !row.starts_with('#'))
    }

    /// The date with which the first comment begins.
    pub fn date(self) -> &'static str {
        &self.0["# ".len().."# YYYY-MM-DD".len()]
    }

    /// For the test of each file: the search needs the order, and the readers the number of fields.
    #[cfg(test)]
    pub fn assert_is_sound(self, fields: usize) {
        assert!(self.0.ends_with('\n') && self.all().is_sorted_by(|a, b| a < b));
        assert!(self.0.lines().skip_while(|row| row.starts_with('#')).eq(self.all()));
        assert_eq!(self.all().find(|row| row.split(',').count() != fields), None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_found_by_its_whole_key() {
        let rows = Rows("# name,value\na,1\na-b,2\nab,3\nz,4\n");
        let found = ["a", "a-b", "ab", "z", "", "b", "zz", "# name", "a,1"].map(|key| rows.get(&[key]));
        assert_eq!(found[..4], [["1"], ["2"], ["3"], ["4"]].map(Some));
        assert_eq!(found[4..], [None; 5]);
    }
}
