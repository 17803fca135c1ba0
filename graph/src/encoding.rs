//! Bytes as text, for every file that a user may have saved from an editor.

use std::borrow::Cow;
use std::io;
use std::path::Path;

/// `bytes` as UTF-8, or as what their byte-order mark says, without that mark.
pub fn decode_text(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, encoding, true) => {
            let problem = format!("it is not {} text", encoding.name());
            Err(io::Error::new(io::ErrorKind::InvalidData, problem))
        }
    }
}

/// The file at `path`, as by [`decode_text`].
pub fn read_text(path: &Path) -> io::Result<String> {
    decode_text(&std::fs::read(path)?).map(Cow::into_owned)
}

/// `text` without a byte-order mark that its reader left in.
pub fn without_mark(text: &str) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(text.as_bytes()).0
}
