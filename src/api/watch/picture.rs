//! `ring.picture`: the ring and its nodes, drawn to fit a terminal of 80 by 24 with psql's frame
//! around it.

use std::f64::consts::TAU;

use pgrx::iter::SetOfIterator;
use pgrx::pg_extern;
use ring_core::admin::health::readiness::is_leaving;
use ring_core::admin::health::{Check, HealthSurvey};
use ring_core::cluster::placement::Placement;
use ring_core::cluster::state::Member;
use ring_core::document::version::NodeId;

use super::{backlog, examine};

const WIDTH: usize = 78;
/// The ring has about twice as many columns as rows, so that it looks round in a terminal.
const RING_ROWS: usize = 13;
const RING_COLUMNS: usize = 2 * RING_ROWS - 1;
/// How many characters form the ring. Each stands for an equal share of it.
const RING_MARKS: usize = 32;
const MOST_NODES_LISTED: usize = RING_ROWS - 2;
const MOST_CHECKS_LISTED: usize = 3;

#[pg_extern]
fn picture() -> SetOfIterator<'static, String> {
    let (checks, survey) = examine();
    let mut lines = survey.map_or_else(Vec::new, |survey| Drawing::new(survey).lines());
    lines.extend(verdict(&checks));
    SetOfIterator::new(lines.into_iter().map(|line| clipped(line.trim_end(), WIDTH)))
}

struct Drawing {
    survey: HealthSurvey,
    owners: Placement,
}

impl Drawing {
    fn new(survey: HealthSurvey) -> Drawing {
        Drawing { owners: survey.cluster.owners(), survey }
    }

    fn lines(&self) -> Vec<String> {
        let mut legend = self.legend().into_iter();
        let line = |row: [char; RING_COLUMNS]| {
            format!("{}   {}", String::from_iter(row), legend.next().unwrap_or_default())
        };
        self.ring().into_iter().map(line).chain([String::new()]).collect()
    }

    /// Draws the ring, with each node's slots gathered into one arc. In their true places the slots
    /// are scattered so finely that so few marks could miss a node altogether.
    fn ring(&self) -> [[char; RING_COLUMNS]; RING_ROWS] {
        let members = &self.survey.cluster.members;
        let ends = members.iter().scan(0.0, |end, member| {
            *end += self.owners.share(member.id);
            Some((member.id, *end))
        });
        let mut grid = [[' '; RING_COLUMNS]; RING_ROWS];
        for mark in 0..RING_MARKS {
            let (sine, cosine) = (TAU * mark as f64 / RING_MARKS as f64).sin_cos();
            let place = |at: f64, size: usize| ((1.0 + at) * (size / 2) as f64).round() as usize;
            let middle = (mark as f64 + 0.5) / RING_MARKS as f64;
            // A share that no member owns still belongs to a removed node.
            let owner = ends.clone().find(|(_, end)| middle < *end);
            grid[place(-cosine, RING_ROWS)][place(sine, RING_COLUMNS)] =
                owner.map_or('?', |(owner, _)| self.mark(owner));
        }
        grid
    }

    /// The character for a node: a letter, in lower case if the node did not report. Past the 26th
    /// member it is `+` or `-`.
    fn mark(&self, node: NodeId) -> char {
        let members = self.survey.cluster.members.iter();
        let letter = members.zip('A'..='Z').find(|(member, _)| member.id == node);
        match (letter, self.survey.report_of(node).is_some()) {
            (Some((_, letter)), true) => letter,
            (Some((_, letter)), false) => letter.to_ascii_lowercase(),
            (None, true) => '+',
            (None, false) => '-',
        }
    }

    fn legend(&self) -> Vec<String> {
        let cluster = &self.survey.cluster;
        let mut members: Vec<&Member> = cluster.members.iter().collect();
        let left_out = members.len().saturating_sub(MOST_NODES_LISTED);
        if left_out > 0 {
            members.sort_by_key(|member| (self.state(member.id) == "up", member.id != cluster.me));
        }
        let row = |member: &&Member| {
            let Member { id, name, site, .. } = member;
            let mark = format!("{}{}", self.mark(*id), if *id == cluster.me { "*" } else { "" });
            let places = [&site.dc, &site.zone].map(String::as_str);
            let places: Vec<&str> = places.into_iter().filter(|it| *it != "default").collect();
            let share = format!("{:.0}%", 100.0 * self.owners.share(*id));
            let backlog = backlog(*id).to_string();
            columns([&mark, name, self.state(*id), &share, &backlog, &places.join("/")])
        };
        let mut lines = vec![columns(["", "node", "state", "share", "backlog", "site"])];
        lines.extend(members.iter().take(MOST_NODES_LISTED).map(row));
        lines.extend((left_out > 0).then(|| format!("   and {left_out} more in ring.nodes")));
        lines
    }

    fn state(&self, node: NodeId) -> &'static str {
        let HealthSurvey { cluster, silent, .. } = &self.survey;
        match self.survey.report_of(node) {
            Some(_) if cluster.joiner() == Some(node) => "joining",
            Some(_) if is_leaving(cluster, node) => "leaving",
            Some(_) => "up",
            None if silent.iter().any(|(each, _)| *each == node) => "down",
            None => "unknown",
        }
    }
}

fn columns([mark, name, state, share, backlog, site]: [&str; 6]) -> String {
    format!("{mark:2} {:14} {state:7} {share:>5} {backlog:>7} {site}", clipped(name, 14))
}

fn verdict(checks: &[Check]) -> Vec<String> {
    let failed: Vec<&Check> = checks.iter().filter(|check| check.ok == Some(false)).collect();
    if failed.is_empty() {
        return vec!["All checks are ok.".into()];
    }
    let (listed, rest) = failed.split_at(failed.len().min(MOST_CHECKS_LISTED));
    let mut lines: Vec<_> = listed.iter().map(|it| format!("{}: {}", it.name, it.detail)).collect();
    let names: Vec<&str> = rest.iter().map(|check| check.name).collect();
    lines.extend((!rest.is_empty()).then(|| format!("Also in ring.health: {}", names.join(", "))));
    lines
}

/// Cuts `text` to `width`, and blanks control characters so that no name or peer's message can
/// break the line.
fn clipped(text: &str, width: usize) -> String {
    let characters = text.chars().map(|it| if it.is_control() { ' ' } else { it });
    if text.chars().count() <= width {
        characters.collect()
    } else {
        characters.take(width - 3).chain("...".chars()).collect()
    }
}
