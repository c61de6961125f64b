//! The command line. Commands return values, and `output` and `render` decide how they look.

mod args;
mod change;
mod context;
mod dispatch;
mod exit;
mod export;
mod import;
mod markdown;
mod moves;
mod offline;
mod output;
mod promote;
mod readiness;
mod render;
mod replay;
mod run;

pub use args::Cli;
use context::{Context, on_signal, read_text};
pub use dispatch::main;
use exit::{BadInput, Exit, bad_input, env};
