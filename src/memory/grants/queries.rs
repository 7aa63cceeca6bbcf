//! Answers a peer's queries: lookups, listings and checksums.

use std::sync::Weak;

use super::{GrantTarget, Grants, request};
use crate::error::Result;
use crate::wire::{Page, Query, fault};

impl Grants {
    /// Answers from the table alone. `None` if the query must read a file or granted bytes, and so needs
    /// `answer_blocking`.
    pub(crate) fn answer(&self, query: &Query) -> Option<Page> {
        let table = self.table.read();
        let blocks = match query {
            Query::Name { name } => {
                table.followed.contains_key(name) || table.empty_file(name).is_some()
            }
            Query::List { from } => *from == 0 && !table.followed.is_empty(),
            Query::Checksum { .. } | Query::Scratch {} => true,
            Query::Address { .. } | Query::Probe {} => false,
        };
        (!blocks).then(|| table.search(query, self.engine()))
    }

    pub(crate) fn answer_blocking(&self, query: &Query) -> Page {
        let found = match *query {
            Query::Name { ref name } => self.refresh(name).map(|()| None),
            Query::Checksum { grant, offset, len } => {
                request::checksum(self, grant, offset, len).map(Some)
            }
            _ => {
                let files: Vec<_> =
                    self.table.read().followed.values().filter_map(Weak::upgrade).collect();
                // A file that cannot be opened is left out of the listing.
                files.iter().for_each(|file| _ = file.refresh());
                Ok(None)
            }
        };
        match found {
            Ok(checksum) => Page { checksum, ..self.table.read().search(query, self.engine()) },
            Err(error) => Page::failed(&error),
        }
    }

    fn refresh(&self, name: &str) -> Result<()> {
        let followed = self.table.read().followed.get(name).and_then(Weak::upgrade);
        followed.map_or(Ok(()), |file| file.refresh())?;
        // A file's changes are found when it is read. Nobody reads an empty file, so its lookup must
        // check whether it has grown.
        let empty = self.table.read().empty_file(name).cloned();
        match empty.as_ref().map(|entry| &entry.target) {
            Some(GrantTarget::File(file)) => file.check_unchanged().map_err(fault::refused),
            _ => Ok(()),
        }
    }
}
