//! The forms in which frameworks' SQS transports expect a message. Nothing here does I/O.

mod choice;
mod framework;
mod wire;

pub use choice::{Format, Rebuilt, Sending, delivers_delayed, machinery, recognise};
pub use framework::{Clues, Framework, Machinery, Recognition};

/// Each name is a file of this folder that has a `FRAMEWORK`. Of several that a queue suggests, the first counts.
macro_rules! frameworks {
    ($($name:ident),*) => {
        $(mod $name;)*
        const FRAMEWORKS: &[&Framework] = &[$(&$name::FRAMEWORK),*];
    };
}
frameworks!(dramatiq, laravel, celery, symfony, masstransit, spring, nservicebus);

#[cfg(test)]
mod tests;
