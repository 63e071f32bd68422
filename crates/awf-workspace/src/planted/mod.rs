//! Planted code: changes that the host would run, or be misled by, without anyone asking it to.

mod git_files;
mod links;
mod table;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub(crate) use table::is_ci_file;

use crate::apply::plan::{Draft, Inputs};
use crate::error::Result;
use crate::git::{self, File, MAX_POINTER_BYTES, Repositories};
use crate::node::{Node, is_directory};
use crate::path::{HostPath, normalize};
use crate::text::Shown;

pub(crate) const BAD_INDEX: &str =
    "an index that is malformed, or names files outside its work tree";
/// How much of the guest's git files one plan reads. Holes and hard links cost the guest nothing.
const MAX_INSPECTED_BYTES: u64 = 2 * git::MAX_FILE_BYTES;

/// Whether a symlink at the relative `path` makes a tool run what it points to.
pub(crate) fn is_run_through(path: &Path, git_file: Option<File>) -> bool {
    matches!(git_file, Some(File::Hook | File::Config))
        || path.ends_with(".git")
        || table::auto_run_reason(path, true).is_some()
}

/// Whether git may be told that a repository's work tree is at `target`.
pub(crate) fn is_work_tree(
    draft: &Draft<'_>,
    repositories: &Repositories,
    directory: &Path,
    target: &Path,
) -> bool {
    links::resolve_untrusted(draft, directory, target).is_some_and(|place| {
        place.starts_with(draft.inputs.files.trees.workspace())
            && !place.ancestors().any(|path| repositories.contains(path))
    })
}

/// Moves planted code from the draft's changes to its withheld ones. Git's settings are left to
/// [`git::reconcile`], which lets them through one by one.
pub(crate) fn withhold(draft: &mut Draft<'_>, repositories: &Repositories) -> Result<()> {
    withhold_past_budget(draft, repositories);
    let judge = Judge::new(draft, repositories);
    let mut found = Vec::new();
    for (path, change) in &draft.changes {
        if draft.inputs.setup.hidden.contains(path) {
            found.push((path.clone(), "this path was hidden from the command".into()));
        } else if let Some(reason) =
            git_files::misplaced(draft, repositories, path, change.after.as_ref())
        {
            found.push((path.clone(), reason.into()));
        } else if let Some(node) = change.after.as_ref().filter(|node| !is_directory(Some(node))) {
            found.extend(judge.reason(path, node)?.map(|reason| (path.clone(), reason)));
        }
    }
    for (directory, _) in repositories.all().filter(|(_, on_host)| !on_host) {
        if judge.has_dormant_code(directory) {
            let reason = "this would make a repository of a directory that holds hooks or settings";
            let signs = crate::path::below(&draft.changes, directory).map(|(path, _)| path);
            let signs = signs.filter(|path| path.parent() == Some(directory) && git::is_sign(path));
            found.extend(signs.map(|path| (path.clone(), reason.to_owned())));
        }
    }
    for (path, reason) in found {
        // Half a work tree's directory would keep its branch from being checked out.
        let whole = path.parent().filter(|parent| {
            path.ends_with("gitdir")
                && repositories.holder_of(parent).is_some()
                && !repositories.survives(draft.inputs, parent)
        });
        draft.withhold(whole.unwrap_or(&path), reason);
    }
    keep_moved_originals(draft);
    Ok(())
}

/// If the guest moved one of the user's own files to where it is withheld, the old one must stay.
fn keep_moved_originals(draft: &mut Draft<'_>) {
    let Inputs { base, .. } = draft.inputs;
    let mut withheld = BTreeMap::new();
    for (path, (node, reason)) in &draft.plan.withheld {
        if node.is_some() && !base.entries.contains_key(path) {
            withheld.insert(path.file_name().unwrap_or_default().to_owned(), reason.clone());
        }
    }
    let removed = draft.changes.iter().filter(|(_, change)| change.after.is_none());
    let moved =
        removed.filter_map(|(path, _)| Some((path.clone(), withheld.get(path.file_name()?)?)));
    for (path, reason) in moved.collect::<Vec<_>>() {
        draft.withhold(&path, format!("its new place is withheld, as {reason}"));
    }
}

/// Withholds the largest of the files that would be read, until the rest fit the budget.
fn withhold_past_budget(draft: &mut Draft<'_>, repositories: &Repositories) {
    let mut sizes = Vec::new();
    for (path, change) in &draft.changes {
        if let Some(Node::File { size: size @ ..=git::MAX_FILE_BYTES, .. }) = change.after {
            let readers = repositories.above(path).filter(|(_, file)| file.is_inspected());
            sizes.extend(readers.map(|_| (size, path.clone())));
        }
    }
    sizes.sort();
    let mut total = 0;
    for (size, path) in sizes {
        total += size;
        if total > MAX_INSPECTED_BYTES {
            draft.withhold(&path, "the command changed more of git's files than can be checked");
            if !draft.is_released(&path) {
                draft.inputs.unread.borrow_mut().insert(path);
            }
        }
    }
}

struct Judge<'a> {
    draft: &'a Draft<'a>,
    repositories: &'a Repositories,
    /// Absolute paths that the host's own settings or symlinks make a tool run.
    run_at: Vec<PathBuf>,
    /// The same, counted from the root of any work tree.
    run_in_work_trees: Vec<PathBuf>,
}

impl<'a> Judge<'a> {
    fn new(draft: &'a Draft<'a>, repositories: &'a Repositories) -> Self {
        let Inputs { files, base, setup, .. } = draft.inputs;
        let mut run: Vec<_> = setup.run_globally.iter().map(|path| path.to_path_buf()).collect();
        let own_root = setup.repository.as_ref().map_or(files.trees.workspace(), |(_, root)| root);
        let mut roots = vec![own_root];
        for (directory, _) in repositories.all().filter(|(_, on_host)| *on_host) {
            run.extend(git::files_run_by(directory, setup.home.as_deref()));
            roots.extend(directory.parent().filter(|_| directory.ends_with(".git")));
        }
        run.sort();
        run.dedup();
        let (mut named, relative): (Vec<_>, Vec<_>) =
            run.into_iter().partition(|path| path.is_absolute());
        named.extend(roots.iter().flat_map(|root| relative.iter().map(|path| root.join(path))));
        named.extend(base.running_links.iter().map(|path| path.to_path_buf()));
        let mut run_at: Vec<_> = named.iter().flat_map(|path| links::way_on_host(path)).collect();
        // A hook in a configured directory may itself be a symlink.
        let inner = named.iter().filter(|path| !path.ends_with(".git")).flat_map(|path| {
            std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path())
        });
        run_at.extend(inner.flat_map(|path| links::way_on_host(&path)));
        run_at.retain(|path| {
            files.trees.roots().any(|root| path.starts_with(root) || root.starts_with(path))
                && !files.trees.workspace().starts_with(path)
                && !repositories.contains(path)
        });
        run_at.sort();
        run_at.dedup();
        let relative =
            relative.iter().filter(|path| !path.starts_with("..")).map(|path| normalize(path));
        let run_in_work_trees = relative.filter(|path| path.file_name().is_some()).collect();
        Self { draft, repositories, run_at, run_in_work_trees }
    }

    fn reason(&self, path: &HostPath, node: &Node) -> Result<Option<String>> {
        let trees = &self.draft.inputs.files.trees;
        let link = match node {
            Node::Symlink { target, .. } => Some(Path::new(target)),
            _ => None,
        };
        let inner = trees.roots().find_map(|root| path.strip_prefix(root).ok()).unwrap_or(path);
        // A branch may have any name.
        let is_ref = |(directory, file): (&Path, File)| {
            directory.ends_with(".git") && matches!(file, File::Ref | File::Log)
        };
        if !self.repositories.above(path).any(is_ref)
            && let Some(reason) = table::auto_run_reason(inner, link.is_some())
        {
            return Ok(Some(reason.into()));
        }
        if self.is_run(path, link.is_some()) {
            return Ok(Some("the host's git settings or symlinks make a tool run this".into()));
        }
        if let Some(target) = link {
            return Ok(self.link_reason(path, target));
        }
        if path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(".git")) {
            let text = self.draft.inputs.files.bytes(path, node, MAX_POINTER_BYTES)?;
            if !text.is_some_and(|text| self.is_safe_git_file(path, &text)) {
                return Ok(Some("this sends git to a repository that was not checked".into()));
            }
        }
        for (directory, file) in self.repositories.above(path) {
            if let Some(reason) = self.git_reason(path, node, directory, file)? {
                return Ok(Some(reason.into()));
            }
        }
        Ok(None)
    }

    fn is_run(&self, path: &Path, link: bool) -> bool {
        let covers = |run: &Path| path.starts_with(run) || (link && run.starts_with(path));
        let is_work_tree = |root: &Path| {
            let dot_git = root.join(".git");
            self.draft.changes.contains_key(&*dot_git) || self.on_host(&dot_git)
        };
        self.run_at.iter().any(|run| covers(run))
            || self.run_in_work_trees.iter().any(|run| {
                path.ancestors().skip(1).any(|root| covers(&root.join(run)) && is_work_tree(root))
            })
    }

    fn on_host(&self, path: &Path) -> bool {
        matches!(self.draft.inputs.files.trees.stamp(path), Ok(Some(_)))
    }

    fn link_reason(&self, path: &Path, target: &Path) -> Option<String> {
        let Inputs { files, setup, .. } = self.draft.inputs;
        let in_git = |path: &Path| {
            let named = path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(".git"));
            named || path.ancestors().any(|path| self.repositories.contains(path))
        };
        if in_git(path) {
            return Some("a symlink among git's own files".into());
        }
        let Some(place) = links::resolve_untrusted(self.draft, path.parent()?, target) else {
            // A link that leads only to itself leads nowhere.
            let is_loop = !links::climbs_back(target)
                && links::resolve(self.draft, path.parent()?, target).is_none();
            return (!is_loop)
                .then(|| format!("a symlink to {}, which may lead anywhere", Shown::path(target)));
        };
        let below = |roots: &[HostPath]| roots.iter().any(|root| place.starts_with(&**root));
        let is_kernel = ["/proc", "/sys", "/dev"].iter().any(|root| place.starts_with(root));
        let in_view = (below(&setup.visible) && !below(&setup.masked) && !is_kernel)
            || place == Path::new("/dev/null");
        let whither = if in_git(&place) {
            "among git's own files"
        } else if setup.hides(&place) {
            "which is hidden"
        } else if place.starts_with(files.trees.workspace()) || in_view {
            return None;
        } else {
            "outside the workspace"
        };
        Some(format!("a symlink to {}, {whither}", Shown::path(target)))
    }

    fn is_safe_git_file(&self, path: &Path, text: &[u8]) -> bool {
        let Some((root, target)) = path.parent().zip(git::pointer(text, "gitdir: ")) else {
            return false;
        };
        let wakes_hooks = !self.on_host(path)
            && self.run_in_work_trees.iter().any(|run| self.on_host(&root.join(run)));
        let place = links::resolve_untrusted(self.draft, root, target);
        !wakes_hooks && place.is_some_and(|place| self.repositories.contains(&place))
    }
}
