//! The labels and values of the small collectives by which ranks agree, on one host and on several.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Failure, FailureKind};

/// The longest encoded value: 2 KiB of data, and room for the lengths inside it.
pub(crate) const MAX_VALUE: usize = 2048 + 128;

/// The longest version, host id or step label, in bytes.
const MAX_LABEL: usize = 256;

pub(crate) fn check_label(what: &str, label: &str) -> Result<(), Failure> {
    if label.len() > MAX_LABEL {
        return Err(Failure::invalid_argument(format!(
            "the {what} has {} bytes; at most {MAX_LABEL} fit",
            label.len()
        )));
    }
    Ok(())
}

pub(crate) fn title_of(label: &str, operation: &str) -> String {
    format!("\"{label}\" ({operation})")
}

/// Undoes [`title_of`].
pub(crate) fn label_in(title: &str) -> &str {
    title.split('"').nth(1).unwrap_or(title)
}

pub(crate) fn encode_value(value: &impl Serialize) -> Result<Vec<u8>, Failure> {
    let value = postcard::to_stdvec(value)
        .map_err(|error| Failure::invalid_argument(format!("cannot encode the value: {error}")))?;
    if value.len() > MAX_VALUE {
        return Err(Failure::invalid_argument(format!("the value has {} bytes; 2 KiB fit", value.len())));
    }
    Ok(value)
}

/// Reads what `rank`, whom `describe` puts into words, gave in the step `title`.
pub(crate) fn decode_value<T: DeserializeOwned>(
    value: &[u8],
    title: &str,
    rank: usize,
    describe: impl Fn() -> String,
) -> Result<T, Failure> {
    match postcard::take_from_bytes(value) {
        Ok((value, [])) => Ok(value),
        _ => Err(Failure::new(
            FailureKind::InvalidUsage,
            vec![rank],
            format!("{} gave another type in {title}", describe()),
        )),
    }
}
