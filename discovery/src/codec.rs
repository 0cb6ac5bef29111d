//! Encodes and decodes a stream's messages with small buffers. tonic's own keep up to 64 KiB for each stream.

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame};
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

/// tonic copies each frame whole into a buffer that never shrinks, and a sidecar's subscriptions arrive in one frame.
pub(crate) fn in_small_frames<B: Body<Data = Bytes>>(body: B) -> impl Body<Data = Bytes, Error = B::Error> {
    let frames = body.into_data_stream().map_ok(small_frames_of);
    StreamBody::new(frames.try_flatten())
}

fn small_frames_of<E>(data: Bytes) -> impl Stream<Item = Result<Frame<Bytes>, E>> {
    let starts = (0..data.len()).step_by(FIRST_SIZE);
    stream::iter(starts.map(move |start| {
        let end = data.len().min(start + FIRST_SIZE);
        Ok(Frame::data(data.slice(start..end)))
    }))
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    use super::*;

    #[tokio::test]
    async fn a_large_frame_arrives_whole_in_small_ones() {
        let data: Bytes = (0..=u8::MAX).cycle().take(2 * FIRST_SIZE + 1).collect();
        let Ok(frames) = in_small_frames(Full::new(data.clone())).into_data_stream().try_collect::<Vec<Bytes>>().await;
        assert_eq!(frames.iter().map(Bytes::len).collect::<Vec<_>>(), [FIRST_SIZE, FIRST_SIZE, 1]);
        assert_eq!(frames.concat(), data);
    }
}
