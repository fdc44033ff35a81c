//! Points on two axes. Some are joined by a line, and one may stand out. Marks differ in shape or fill.

use maud::{Markup, Render, html};

use super::plot::{Plot, Scale};

/// In the order of painting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Other,
    Joined,
    Chosen,
}

#[derive(Clone)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    pub mark: Mark,
    pub hover: String,
}

#[derive(Default)]
pub struct Scatter<'a> {
    pub x_label: &'a str,
    pub y_label: &'a str,
    /// `x` is in seconds, and is drawn on a logarithmic scale.
    pub x_is_duration: bool,
    /// Those that are joined come in the line's order.
    pub points: Vec<Point>,
    pub legend: Vec<(Mark, &'a str)>,
    /// A dashed upright line and its name.
    pub x_rule: Option<(f64, String)>,
    /// A dashed level line and its name.
    pub y_rule: Option<(f64, String)>,
}

fn symbol(mark: Mark, x: f64, y: f64, hover: &str) -> Markup {
    html! {
        @match mark {
            Mark::Other => circle.other cx=(x) cy=(y) r="3" { title { (hover) } },
            Mark::Joined => circle.joined cx=(x) cy=(y) r="4" { title { (hover) } },
            Mark::Chosen => path.chosen d={ "M" (x) " " (y) "m0-7l7 7-7 7-7-7z" } { title { (hover) } },
        }
    }
}

impl Render for Scatter<'_> {
    fn render(&self) -> Markup {
        let extent = |value: fn(&Point) -> f64, rule: &Option<(f64, String)>| {
            let values = self.points.iter().map(value).chain(rule.iter().map(|rule| rule.0));
            let ends = values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
            ends.unwrap_or_default()
        };
        let (across, up) = (extent(|point| point.x, &self.x_rule), extent(|point| point.y, &self.y_rule));
        let scale = if self.x_is_duration { Scale::durations } else { Scale::linear };
        let (plot, y) = (Plot::new(scale(across.0, across.1)), Scale::linear(up.0, up.1));
        let marked = |mark| self.points.iter().filter(move |point| point.mark == mark);
        let line: Vec<_> = marked(Mark::Joined)
            .map(|point| format!("{},{}", plot.x(point.x), plot.y(&y, point.y)))
            .collect();
        let data = html! {
            (plot.y_axis(&y, self.y_label))
            @if let Some((at, name)) = &self.x_rule {
                path.rule.dashed d={ "M" (plot.x(*at)) " " (plot.top) "V" (plot.bottom) } {}
                text x=(plot.x(*at)) y=(plot.top + 14.0) text-anchor=(if plot.x(*at) > plot.left + 60.0 { "end" } else { "start" }) {
                    "\u{a0}" (name) "\u{a0}"
                }
            }
            @if let Some((at, name)) = &self.y_rule {
                path.rule.dashed d={ "M" (plot.left) " " (plot.y(&y, *at)) "H" (plot.right) } {}
                text x=(plot.left + 4.0) y=(plot.y(&y, *at)) dy="-4" { (name) }
            }
            polyline.line points=(line.join(" ")) {}
            @for point in [Mark::Other, Mark::Joined, Mark::Chosen].into_iter().flat_map(marked) {
                (symbol(point.mark, plot.x(point.x), plot.y(&y, point.y), &point.hover))
            }
        };
        let legend = self.legend.iter().map(|&(mark, name)| (symbol(mark, 9.0, 6.0, name), name)).collect();
        plot.figure(self.x_label, legend, data)
    }
}
