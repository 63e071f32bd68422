//! Brings over dependencies that several runs have had a part in. That is a run of its own, whose
//! change set is the whole directory, so it is checked and undone like any other.

use std::path::Path;

use awf_changes::{Overlay, Xattrs};

use super::Run;
use crate::apply::ApplyOptions;
use crate::changes::{ChangeSet, Entry};
use crate::dependencies::Dependencies;
use crate::error::{During, Error, Result};
use crate::outcome::Outcome;
use crate::path::HostPath;
use crate::receive::{Limits, Origin, receive};
use crate::record::{Part, Setup, Summary};

impl Run {
    pub(super) fn bring_over(&self, options: &ApplyOptions) -> Result<Outcome> {
        let [path] = &options.paths[..] else {
            return Err(self
                .record
                .wrong_state("started from kept dependencies; name one of those at a time"));
        };
        let gone = || Error::NoSuchChange(path.clone());
        let kept = Dependencies::existing(&self.store, &self.setup)?.ok_or_else(gone)?;
        let (root, holder) = kept.find(path).ok_or_else(gone)?;
        let parent = root.parent().ok_or_else(gone)?;

        let command = ["awf", "apply", &path.to_string_lossy()].map(String::from).into();
        let summary = Summary::new(
            self.record.summary.trees.clone(),
            command,
            self.record.summary.runtime.clone(),
        );
        let setup = Setup { notes: Vec::new(), grafts: Default::default(), ..self.setup.clone() };
        let mut run =
            self.store.create(&format!("{:012x}", fastrand::u64(..1 << 48)), summary, setup)?;
        run.record.save(Part::Setup, &run.setup)?;
        let set = run.receive_directory(&holder, parent, &root)?;
        drop(kept);
        run.settle(set, None, options, false)
    }

    /// Stores the change set that makes `root` in `parent` what it is in `holder`.
    fn receive_directory(
        &mut self,
        holder: &Path,
        parent: &Path,
        root: &HostPath,
    ) -> Result<ChangeSet> {
        let overlay = Overlay {
            upper: holder.to_owned(),
            lowers: Vec::new(),
            xattrs: Xattrs::User,
            is_local: false,
            only: Vec::new(),
        };
        let (mut stream, mut writer) = std::io::pipe().during("read", holder)?;
        let trees = std::mem::replace(&mut self.record.summary.trees, vec![parent.into()]);
        let origin = Origin { setup: &self.setup, snapshot: &|| None, layers: &[] };
        let received = std::thread::scope(|scope| {
            // If this fails, the stream is cut short.
            scope.spawn(move || awf_changes::export(&[overlay], &mut writer));
            let received = receive(&self.record, &mut stream, origin, Limits::default());
            drop(stream);
            received
        });
        self.record.summary.trees = trees;
        let (mut set, _) = received?;
        set.entries.entry(root.clone()).or_insert(Entry { node: None, clears: true });
        set.entries.values_mut().for_each(|entry| entry.clears = true);
        let trees = self.record.trees()?;
        for above in parent.ancestors().take_while(|above| *above != self.record.workspace()) {
            let node = trees.current(above)?.map(|(_, node)| node);
            set.entries.insert(above.into(), Entry { node, clears: false });
        }
        if !self.record.has(Part::Pack) {
            std::fs::write(self.record.path(Part::Pack), "")
                .during("write", &self.record.path(Part::Pack))?;
        }
        self.record.commit(Part::Changes, &set).map(|()| set)
    }
}
