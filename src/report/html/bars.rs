//! Horizontal bars, each with its name and its value in words.

use maud::{Markup, html};

use super::Ink;
use super::plot::{Plot, Scale, WIDTH, tidy};

const ROW: f64 = 26.0;
/// A longer name is cut short, and shows in full on hover.
const LONGEST_NAME: usize = 28;

pub struct Bar {
    pub name: String,
    /// Not negative.
    pub value: f64,
    /// The value as people read it, such as `$1,200 (40%)`.
    pub text: String,
    pub ink: Ink,
    /// The least and greatest value seen, drawn as a whisker.
    pub range: Option<(f64, f64)>,
}

impl Bar {
    pub fn new(name: impl Into<String>, value: f64, text: String, ink: Ink) -> Bar {
        Bar { name: name.into(), value, text, ink, range: None }
    }

    fn reach(&self) -> f64 {
        self.range.map_or(self.value, |(_, high)| high.max(self.value))
    }

    fn short_name(&self) -> String {
        match self.name.char_indices().nth(LONGEST_NAME) {
            Some((cut, _)) => format!("{}…", &self.name[..cut]),
            None => self.name.clone(),
        }
    }
}

pub fn bars(x_label: &str, bars: &[Bar]) -> Markup {
    let x = Scale::linear(0.0, bars.iter().map(Bar::reach).fold(0.0, f64::max));
    let plot = Plot { left: 200.0, right: WIDTH - 130.0, top: 0.0, bottom: ROW * bars.len() as f64 + 4.0, x };
    let data = html! {
        @for (index, bar) in bars.iter().enumerate() {
            @let middle = ROW * (index as f64 + 0.5);
            g {
                title { (bar.name) ": " (bar.text) }
                text x=(plot.left - 8.0) y=(middle + 4.0) text-anchor="end" { (bar.short_name()) }
                rect x=(plot.left) y=(middle - 9.0) width=(tidy(plot.x(bar.value.max(0.0)) - plot.left)) height="18"
                    fill=(bar.ink.fill()) {}
                @if let Some((low, high)) = bar.range.filter(|(low, high)| low < high) {
                    path.line d={ "M" (plot.x(low)) " " (middle - 5.0) "v10m0-5H" (plot.x(high)) "m0-5v10" } {}
                }
                text x=(tidy(plot.x(bar.reach()) + 6.0)) y=(middle + 4.0) { (bar.text) }
            }
        }
    };
    plot.figure(x_label, Vec::new(), data)
}
