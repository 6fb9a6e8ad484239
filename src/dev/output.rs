//! What `reach dev` prints.

use std::{fmt::Display, io::Write};

/// Unlike `println!`, survives a closed terminal, after which the commands must still be stopped.
pub fn say(line: impl Display) {
    writeln!(std::io::stdout(), "{line}").ok();
}
