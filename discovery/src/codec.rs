//! Encodes a stream's messages with small buffers. tonic's own keep up to 64 KiB for each stream.

use moorline_stream::wire::{Subscription, Update};
use tonic::codec::{BufferSettings, Codec};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

/// A buffer starts with this size, and grows for a message that needs more.
const FIRST_SIZE: usize = 256;
/// Updates that wait are gathered until they are this long. The connection gathers them further.
const GATHERED: usize = 1024;

pub(crate) struct SmallBuffers;

impl Codec for SmallBuffers {
    type Encode = Update;
    type Decode = Subscription;
    type Encoder = ProstEncoder<Update>;
    type Decoder = ProstDecoder<Subscription>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<Update, Subscription>::raw_encoder(BufferSettings::new(FIRST_SIZE, GATHERED))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<Update, Subscription>::raw_decoder(BufferSettings::new(FIRST_SIZE, GATHERED))
    }
}
