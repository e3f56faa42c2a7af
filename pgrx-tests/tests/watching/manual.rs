//! docs/health.md, whose names the tests hold the product to.

const PAGE: &str = include_str!("../../../docs/health.md");

/// All that is set as code in the first column of the tables under this heading, in order.
pub fn names_under(heading: &str) -> Vec<&'static str> {
    let (_, rest) = PAGE.split_once(&format!("## {heading}\n")).expect(heading);
    let rows = rest.lines().take_while(|line| !line.starts_with('#'));
    let cells = rows.filter_map(|line| line.strip_prefix('|')?.split('|').next());
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect()
}
