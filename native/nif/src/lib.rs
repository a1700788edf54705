//! The NIF behind the Elixir API.
