//! What the engines of this process log.

use std::fs::File;

use tempfile::NamedTempFile;

pub struct Log(NamedTempFile);

/// The subscriber lives for ever, so it opens the file for each line and keeps no descriptor.
impl Log {
    pub fn capture(level: tracing::Level) -> Self {
        let file = NamedTempFile::new().unwrap();
        let path = file.path().to_owned();
        let open = move || {
            File::options().append(true).open(&path).or_else(|_| File::create("/dev/null")).unwrap()
        };
        tracing_subscriber::fmt().with_max_level(level).with_ansi(false).with_writer(open).init();
        Self(file)
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(self.0.path()).unwrap()
    }
}
