//! Finds the server name in a TLS ClientHello that arrives in pieces of any size.
//!
//! The parser keeps no input but the name, and says which bytes it need not see, so that an eBPF
//! program can run it over packets without copying them.

/// Room for the longest DNS name, padded with zeros.
pub const NAME_BYTES: usize = 256;

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const MAJOR_VERSION: u8 = 3;
const CLIENT_HELLO: u32 = 1;
const SERVER_NAME: u32 = 0;
const MAX_RECORD: u32 = 1 << 14;
const MAX_HELLO: u32 = 1 << 16;
const MAX_NAME: u32 = 254;
const VERSION_AND_RANDOM: u32 = 34;

/// How far the parser has come. Every state but `More` is final.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    More = 0,
    /// The hello has ended, and held exactly one name.
    Named,
    /// The stream does not open with a TLS record.
    NotTls,
    /// The hello has ended, and held no name.
    Nameless,
    /// It opens as TLS, but is no well-formed hello with at most one name.
    Malformed,
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
enum Field {
    Type = 0,
    Length,
    SessionLength,
    CiphersLength,
    CompressionLength,
    ExtensionsLength,
    ExtensionType,
    ExtensionLength,
    NameExtensionLength,
    NameListLength,
    NameType,
    NameLength,
    Name,
}

/// The parser. All zeros is its initial state.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Hello {
    /// In lower case, with no trailing dot. It comes first so that a map key can end in it.
    name: [u8; NAME_BYTES],
    /// Bytes left in the current record, in the hello, and in the name extension.
    record_left: u32,
    hello_left: u32,
    name_left: u32,
    /// Bytes to pass over before the next field.
    skip: u32,
    /// The current field so far, and how many of its bytes are still to come after the next.
    value: u32,
    more: u8,
    field: Field,
    /// Bytes read of the current record's header, and the first of them.
    header: u8,
    record_type: u8,
    name_length: u8,
    has_name: bool,
    is_tls: bool,
    progress: Progress,
}

impl Default for Hello {
    fn default() -> Self {
        Self {
            name: [0; NAME_BYTES],
            record_left: 0,
            hello_left: 0,
            name_left: 0,
            skip: 0,
            value: 0,
            more: 0,
            field: Field::Type,
            header: 0,
            record_type: 0,
            name_length: 0,
            has_name: false,
            is_tls: false,
            progress: Progress::More,
        }
    }
}

/// Whether a stream that opens with this byte may turn out to be TLS.
///
/// An alert counts, because some servers read past one to the hello behind it.
#[inline(always)]
pub const fn may_open_tls(byte: u8) -> bool {
    byte == HANDSHAKE || byte == ALERT
}

impl Hello {
    #[inline(always)]
    pub const fn progress(&self) -> Progress {
        self.progress
    }

    /// Whether the whole name has been read. A second one may still follow.
    #[inline(always)]
    pub const fn has_name(&self) -> bool {
        self.has_name
    }

    /// The name read so far, padded with zeros.
    #[inline(always)]
    pub const fn padded_name(&self) -> &[u8; NAME_BYTES] {
        &self.name
    }

    /// The name read so far.
    pub fn name(&self) -> &[u8] {
        &self.name[..usize::from(self.name_length)]
    }

    /// Reads the next piece of the stream.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Progress {
        while self.progress == Progress::More {
            let Some(&byte) = bytes.first() else { break };
            let skipped = self.skip(u32::try_from(bytes.len()).unwrap_or(u32::MAX));
            if skipped == 0 {
                self.read(byte);
            }
            bytes = &bytes[skipped.max(1) as usize..];
        }
        self.progress
    }

    /// Passes over at most `available` bytes whose values do not matter, and returns how many.
    #[inline(always)]
    pub fn skip(&mut self, available: u32) -> u32 {
        if self.header != 5 {
            return 0;
        }
        let count = self.skip.min(self.record_left).min(available);
        if count != 0 {
            self.skip -= count;
            self.consume(count);
            self.check_end();
        }
        count
    }

    /// Reads one byte. Call it only when `skip` passes over none.
    #[inline(always)]
    pub fn read(&mut self, byte: u8) {
        if self.header != 5 {
            return self.read_header(byte);
        }
        self.consume(1);
        self.value = self.value << 8 | u32::from(byte);
        if self.more != 0 {
            self.more -= 1;
        } else {
            let value = core::mem::take(&mut self.value);
            if !self.end_field(value) {
                return self.fail();
            }
        }
        self.check_end();
    }

    #[inline(always)]
    fn read_header(&mut self, byte: u8) {
        let valid = match self.header {
            0 => {
                self.record_type = byte;
                may_open_tls(byte)
            }
            1 if self.is_tls || byte == MAJOR_VERSION => {
                self.is_tls = true;
                byte == MAJOR_VERSION && self.record_type == HANDSHAKE
            }
            // Go takes a first record of such a version, so it is TLS if the rest fits.
            1 => byte < 0x10,
            2 => true,
            3 => {
                self.record_left = u32::from(byte) << 8;
                true
            }
            _ if self.record_type == ALERT => {
                self.is_tls = self.record_left == 0 && byte == 2;
                false
            }
            _ => {
                self.record_left |= u32::from(byte);
                self.record_left != 0 && self.record_left <= MAX_RECORD
            }
        };
        self.header += 1;
        if !valid {
            self.fail();
        }
    }

    #[inline(always)]
    fn fail(&mut self) {
        self.progress = if self.is_tls { Progress::Malformed } else { Progress::NotTls };
    }

    #[inline(always)]
    fn consume(&mut self, count: u32) {
        self.hello_left = self.hello_left.wrapping_sub(count);
        self.record_left -= count;
        if self.record_left == 0 {
            self.header = 0;
        }
    }

    /// Moves to a field of `width` bytes that starts after `skip` others.
    #[inline(always)]
    fn expect(&mut self, skip: u32, field: Field, width: u8) -> bool {
        (self.skip, self.field, self.more) = (skip, field, width - 1);
        true
    }

    /// Acts on a complete field, and returns whether it is valid.
    #[inline(always)]
    fn end_field(&mut self, value: u32) -> bool {
        match self.field {
            Field::Type => {
                self.is_tls |= value == CLIENT_HELLO;
                value == CLIENT_HELLO && self.expect(0, Field::Length, 3)
            }
            Field::Length => {
                self.hello_left = value;
                value <= MAX_HELLO && self.expect(VERSION_AND_RANDOM, Field::SessionLength, 1)
            }
            Field::SessionLength => self.expect(value, Field::CiphersLength, 2),
            Field::CiphersLength => self.expect(value, Field::CompressionLength, 1),
            Field::CompressionLength => self.expect(value, Field::ExtensionsLength, 2),
            Field::ExtensionsLength => {
                value == self.hello_left && self.expect(0, Field::ExtensionType, 2)
            }
            Field::ExtensionType if value == SERVER_NAME => {
                !self.has_name && self.expect(0, Field::NameExtensionLength, 2)
            }
            Field::ExtensionType => self.expect(0, Field::ExtensionLength, 2),
            Field::ExtensionLength => self.expect(value, Field::ExtensionType, 2),
            // The three nested lengths must agree, which leaves room for one name only.
            Field::NameExtensionLength => {
                self.name_left = value.wrapping_sub(5);
                (1..=MAX_NAME).contains(&self.name_left) && self.expect(0, Field::NameListLength, 2)
            }
            Field::NameListLength => {
                value == self.name_left + 3 && self.expect(0, Field::NameType, 1)
            }
            Field::NameType => value == 0 && self.expect(0, Field::NameLength, 2),
            Field::NameLength => value == self.name_left && self.expect(0, Field::Name, 1),
            Field::Name => self.push_name(value as u8),
        }
    }

    #[inline(always)]
    fn push_name(&mut self, byte: u8) -> bool {
        self.name_left -= 1;
        self.has_name = self.name_left == 0;
        if !(self.has_name && byte == b'.') {
            self.name[usize::from(self.name_length)] = byte.to_ascii_lowercase();
            self.name_length += 1;
        }
        if self.has_name {
            self.expect(0, Field::ExtensionType, 2);
        }
        // A zero would pass for the padding of a shorter name.
        byte != 0
    }

    #[inline(always)]
    fn check_end(&mut self) {
        if matches!(self.field, Field::Type | Field::Length) {
            return;
        }
        if self.skip > self.hello_left {
            self.progress = Progress::Malformed;
        } else if self.hello_left == 0 {
            let may_end = matches!(self.field, Field::ExtensionType | Field::ExtensionsLength);
            self.progress = match (may_end && self.more == 1, self.has_name) {
                (false, _) => Progress::Malformed,
                (true, true) => Progress::Named,
                (true, false) => Progress::Nameless,
            };
        }
    }
}
