//! A reader can get to every page, and no link leads nowhere.

use crate::page::{Page, root, spans};

/// Those within the repository.
fn targets(page: &Page) -> impl Iterator<Item = &str> {
    let targets = page.prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
    targets.filter(|target| !target.contains("://"))
}

/// As forges derive it.
fn anchor(heading: &str) -> String {
    let kept = heading.chars().filter(|&it| it.is_alphanumeric() || " -_".contains(it));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

fn resolves(from: &Page, target: &str) -> bool {
    let (file, fragment) = target.split_once('#').unwrap_or((target, ""));
    let own = root().join(&from.path);
    let file = if file.is_empty() { own } else { own.with_file_name(file) };
    let has_anchor =
        || Page::read(file.to_str().unwrap()).headings().any(|it| anchor(it) == fragment);
    file.exists() && (fragment.is_empty() || has_anchor())
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_that_exist() {
    let pages = Page::all();
    let links = pages.iter().flat_map(|page| targets(page).map(move |target| (page, target)));
    let (sound, broken): (Vec<_>, Vec<_>) = links.partition(|(page, it)| resolves(page, it));
    let broken: Vec<_> = broken.iter().map(|(page, it)| format!("{}: {it}", page.path)).collect();
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(sound.len() > pages.len());
}

#[test]
fn every_path_into_the_source_exists() {
    let pages = Page::all();
    let is_source =
        |span: &&str| ["core/", "src/", "sql/"].iter().any(|folder| span.starts_with(folder));
    let paths: Vec<_> = pages.iter().flat_map(|it| spans(&it.prose).filter(is_source)).collect();
    let gone: Vec<_> = paths.iter().filter(|path| !root().join(path).exists()).collect();
    assert!(gone.is_empty(), "the manual names {gone:?}, which do not exist");
    assert!(paths.contains(&"src/runtime/settings.rs"));
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read("README.md");
    let list: String = readme.rows("Manual").iter().map(|row| row[1]).collect();
    for Page { path, .. } in Page::all().iter().filter(|page| page.path != readme.path) {
        assert!(list.contains(&format!("]({path})")), "{path} is not listed");
    }
}
