//! One line of what `explain` prints.

pub use moorline_model::checks::call::State;

/// What was found about one link of the chain.
pub struct Link {
    pub state: State,
    pub text: String,
}

impl Link {
    pub fn ok(text: impl Into<String>) -> Self {
        Self { state: State::Ok, text: text.into() }
    }

    pub fn unknown(text: impl Into<String>) -> Self {
        Self { state: State::Unknown, text: text.into() }
    }

    pub fn broken(text: impl Into<String>) -> Self {
        Self { state: State::Broken, text: text.into() }
    }

    pub fn ok_if(condition: bool, text: impl Into<String>) -> Self {
        if condition { Self::ok(text) } else { Self::broken(text) }
    }
}
