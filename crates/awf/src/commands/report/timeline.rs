//! Requests over time, in one lane for each model and host.

use super::{omitted, text};
use maud::{Markup, html};
use std::collections::BTreeMap;

const MAX_LANES: usize = 30;
/// Requests that fall in one slot share a mark, so the picture's size has a bound.
const SLOTS: u64 = 200;
const AXIS_STEPS: u64 = 4;

/// In rising order of importance: a mark shows the greatest kind in its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Model,
    Allowed,
    Denied,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Allowed => "allowed",
            Self::Denied => "denied",
        }
    }
}

/// A request, with the milliseconds since the run's start.
pub type Event = (u64, Kind);

pub struct Lane<'a> {
    pub name: &'a str,
    pub events: &'a [Event],
}

pub fn render(lanes: &[Lane<'_>]) -> Markup {
    let Some(last) = lanes.iter().flat_map(|lane| lane.events).map(|(time, _)| *time).max() else {
        return html! { p.quiet { "No request was logged." } };
    };
    let step = axis_step(last);
    html! {
        div.timeline {
            @for lane in lanes.iter().take(MAX_LANES) {
                code title=(text(lane.name)) { (text(lane.name)) }
                svg viewBox={ "0 0 " (SLOTS) " 1" } preserveAspectRatio="none" {
                    @for (slot, (kind, count)) in marks(lane.events, step * AXIS_STEPS) {
                        rect class=(kind.name()) x=(slot) width="0.8" height="1" {
                            title { (count) " from " (elapsed(slot * step * AXIS_STEPS / SLOTS)) }
                        }
                    }
                }
            }
            span.key {
                @for kind in [Kind::Model, Kind::Allowed, Kind::Denied] {
                    span class=(kind.name()) { "■ " (kind.name()) " " }
                }
            }
            div.axis { @for index in 0..=AXIS_STEPS { span { (elapsed(index * step)) } } }
        }
        (omitted(lanes.len().saturating_sub(MAX_LANES), "lanes", "awf logs"))
    }
}

/// The shortest round step at which the axis passes `last`.
fn axis_step(last: u64) -> u64 {
    let least = last / AXIS_STEPS + 1;
    let units = [1, 10, 100, 1000, 60_000, 3_600_000];
    least.next_multiple_of(units.into_iter().rfind(|unit| *unit <= least).unwrap_or(1))
}

fn marks(events: &[Event], span: u64) -> BTreeMap<u64, (Kind, u64)> {
    let mut marks = BTreeMap::new();
    for &(time, kind) in events {
        let (shown, count) = marks.entry(time * SLOTS / span).or_insert((kind, 0));
        (*shown, *count) = (kind.max(*shown), *count + 1);
    }
    marks
}

pub fn elapsed(milliseconds: u64) -> String {
    format!("{:#}", jiff::SignedDuration::from_millis(milliseconds.cast_signed()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_request_is_on_the_axis() {
        for last in [0, 3, 4, 39, 40, 3999, 4000, 239_999, 240_000, 86_400_000] {
            let span = axis_step(last) * AXIS_STEPS;
            assert!(last < span && span <= 2 * last + 2 * AXIS_STEPS, "{last} on {span}");
        }
    }

    #[test]
    fn a_denial_is_not_lost_among_allowed_requests() {
        let events = [(0, Kind::Allowed), (1, Kind::Denied), (2, Kind::Allowed)];
        assert_eq!(marks(&events, 1000), [(0, (Kind::Denied, 3))].into());
    }
}
