//! What the guest sees: which trees, and what is hidden or replaced in them.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;
use serde_bytes::ByteBuf;

use crate::dependencies::Dependencies;
use crate::disk::short_digest;
use crate::error::{During, Result};
use crate::git;
use crate::path::{HostPath, bytes, normalize};
use crate::patterns::{Hiding, Patterns};
use crate::record::{Part, Record, Setup};
use crate::run::Run;
use crate::snapshot::{self, Entry, Found, Grafts, Medium, Pin, Request, Rules};
use crate::store::{Begin, Scope};

/// A directory that the guest sees at its host path and may change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    pub path: PathBuf,
    /// The directories that the guest sees there, top first, or the one image.
    pub layers: Vec<PathBuf>,
    /// Where the layers are the real directory: files that the guest sees with other contents, by
    /// relative path.
    pub overrides: Vec<(PathBuf, Vec<u8>)>,
    /// Likewise, the relative paths that it does not see. None lies below another.
    pub hidden: Vec<PathBuf>,
}

/// The roots of a run's trees, and all that is known of the guest's view before they are read.
pub(crate) fn survey(begin: &Begin) -> Result<(Vec<HostPath>, Hiding, Setup)> {
    let workspace = &begin.workspace;
    let host_paths = |paths: &[PathBuf]| paths.iter().cloned().map(HostPath).collect();
    let literal = begin.hide_paths.iter().map(|path| normalize(&workspace.join(path)));
    let hidden: BTreeSet<_> = literal
        .filter(|path| path.starts_with(workspace) && path != workspace)
        .map(HostPath)
        .collect();
    let hiding = Hiding::new(workspace, &begin.hide, hidden.clone())?;
    Patterns::from_flags(workspace, "--bring-back", &begin.bring_back)?;
    let mut setup = Setup {
        hidden,
        visible: host_paths(&begin.visible),
        masked: host_paths(&begin.masked),
        home: begin.home.clone().map(HostPath),
        bring_back: begin.bring_back.clone(),
        dependency_store: match &begin.scope {
            Scope::Workspace => Some(short_digest(&[bytes(workspace)])),
            Scope::Job(job) => Some(short_digest(&[bytes(workspace), job.as_bytes()])),
            Scope::Run => None,
        },
        ..Setup::default()
    };
    if let Some(home) = &begin.home {
        let xdg_config_home = begin.xdg_config_home.as_deref();
        setup.run_globally = host_paths(&git::files_run_globally(home, xdg_config_home));
        setup.global_excludes = git::global_excludes_file(home, xdg_config_home).map(HostPath);
    }

    let mut roots = vec![HostPath(workspace.clone())];
    let dot_git = workspace.join(".git");
    let is_hidden = dot_git
        .symlink_metadata()
        .is_ok_and(|it| hiding.hides(workspace, ".git".as_ref(), it.is_dir()));
    if !is_hidden
        && let Some(repository) =
            git::Layout::discover(workspace, begin.home.as_deref(), &mut setup.notes)
    {
        if !repository.common.starts_with(workspace) {
            roots.push(HostPath(repository.common));
        }
        setup.repository = Some((HostPath(repository.directory), HostPath(repository.work_tree)));
    }
    Ok((roots, hiding, setup))
}

/// Takes the run's snapshot or, in live mode, finds what must be covered in the real trees.
pub(crate) fn prepare(run: &mut Run, begin: &Begin, hiding: &Hiding) -> Result<()> {
    let Run { store, record, setup, .. } = run;
    if let Medium::Live = begin.medium {
        cover(record, hiding, setup)?;
    } else {
        // No other run may change the kept dependencies while they are read.
        let mut kept = Dependencies::existing(store, setup)?;
        let grafts = kept
            .as_mut()
            .map(|kept| kept.grafts(record.workspace(), setup))
            .transpose()?
            .unwrap_or_default();
        let request = Request {
            record,
            medium: begin.medium,
            hiding,
            grafts: &grafts,
            bound_bytes: begin.limits.snapshot_bytes,
        };
        *setup = snapshot::take(store, &request, setup)?;
    }
    let nested =
        setup.hidden.iter().filter(|path| path.parent().is_some_and(|parent| setup.hides(parent)));
    for path in nested.cloned().collect::<Vec<_>>() {
        setup.hidden.remove(&path);
    }
    Ok(())
}

/// The repositories and hidden paths in the real trees.
pub(crate) fn search(roots: &[HostPath], hiding: &Hiding) -> Found {
    let rules = Rules { hiding, ignores: None, grafts: &Grafts::default() };
    roots.iter().fold(Found::default(), |found, root| {
        snapshot::scan(root, &mut Entry::default(), &rules, found)
    })
}

fn cover(record: &Record, hiding: &Hiding, setup: &mut Setup) -> Result<()> {
    let workspace = record.workspace();
    let found = search(&record.summary.trees, hiding);
    if let Some(path) = found.too_deep.first().filter(|_| hiding.has_patterns()) {
        let start: PathBuf =
            path.strip_prefix(workspace).unwrap_or(path).components().take(3).collect();
        return Err(Errno::NAMETOOLONG).during("look for files to hide in", &start);
    }
    setup.hidden.extend(found.hidden.into_iter().map(HostPath));
    git::shield(&record.summary.trees, found.git_directories, setup);
    for layout in git::note_partly_seen(workspace, setup) {
        if let Some((index, true)) = git::index_with_marks(&layout, workspace, setup) {
            setup
                .overrides
                .push((HostPath(layout.directory.join("index")), ByteBuf::from(index.to_bytes())));
        }
    }
    Ok(())
}

pub(crate) fn trees(record: &Record, setup: &Setup) -> Result<Vec<Tree>> {
    let roots = record.summary.trees.iter();
    if record.has(Part::Snapshot) {
        let pin: Pin = record.load(Part::Snapshot)?;
        let tree = |(root, layers): (&HostPath, Vec<HostPath>)| Tree {
            path: root.to_path_buf(),
            layers: layers.into_iter().map(|layer| layer.0).collect(),
            overrides: Vec::new(),
            hidden: Vec::new(),
        };
        return Ok(roots.zip(pin.layers).map(tree).collect());
    }
    let tree = |(number, root): (usize, &HostPath)| {
        let inside = |path: &HostPath| {
            let relative = path.strip_prefix(&**root).ok()?;
            matches!(relative.components().next()?, Component::Normal(_))
                .then(|| relative.to_owned())
        };
        // A run in format 1 had this copy if the real directory could not be a layer.
        let copy = record.directory.join(format!("scratch/{number}/copy"));
        let layer: &Path = if copy.exists() { &copy } else { root };
        Tree {
            path: root.to_path_buf(),
            layers: vec![layer.to_owned()],
            overrides: setup
                .overrides
                .iter()
                .filter_map(|(path, bytes)| Some((inside(path)?, bytes.to_vec())))
                .collect(),
            hidden: setup.hidden.iter().filter_map(inside).collect(),
        }
    };
    Ok(roots.enumerate().map(tree).collect())
}
