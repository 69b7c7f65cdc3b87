//! Reads IDX files of unsigned bytes, gzipped or not.

use std::io::{BufRead, ErrorKind, Read};

use anyhow::{Context, Result, anyhow, ensure};
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTES: u8 = 0x08;

/// Goes by content, since browsers unpack files without renaming them.
pub fn unpack<'a>(mut file: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    Ok(if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    })
}

/// The bytes of all items, each of which must have the shape `item`.
pub fn read(file: impl BufRead, item: &[usize]) -> Result<Vec<u8>> {
    let mut file = unpack(file)?;
    let mut next_field = || {
        let mut field = [0; 4];
        file.read_exact(&mut field)
            .map(|()| field)
            .map_err(|error| match error.kind() {
                ErrorKind::UnexpectedEof => anyhow!("it ends inside its header"),
                _ => error.into(),
            })
    };
    let (magic, expected) = (next_field()?, [0, 0, UNSIGNED_BYTES, item.len() as u8 + 1]);
    ensure!(
        magic == expected,
        "it is not the right kind of IDX file: it starts with {magic:02x?}, not {expected:02x?}"
    );
    let mut next_size = || next_field().map(|field| u32::from_be_bytes(field) as usize);
    let count = next_size()?;
    let shape = item
        .iter()
        .map(|_| next_size())
        .collect::<Result<Vec<_>>>()?;
    ensure!(
        shape == item,
        "its items have shape {shape:?}, not {item:?}"
    );
    ensure!(count > 0, "it holds no items");

    // The buffer grows with what is there, so a false count allocates nothing.
    let expected = count as u64 * item.iter().product::<usize>() as u64;
    let mut bytes = Vec::new();
    file.take(expected + 1)
        .read_to_end(&mut bytes)
        .context("it is damaged or cut short")?;
    let found = bytes.len() as u64;
    ensure!(
        found >= expected,
        "it is cut short: {count} items take {expected} bytes, and it has {found}"
    );
    ensure!(found == expected, "it goes on after its {count} items");
    Ok(bytes)
}
