//! A kernel's inputs and outputs.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

/// An allocation of this many bytes failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutOfMemory(pub usize);

/// Memory that a kernel reads. It is an address, not a slice, because a loop's tape keeps it while the bytes change.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    start: *const u8,
    size: usize,
    /// `None` if someone else can change the bytes, so that nothing may be remembered about them.
    pub derived: Option<&'a Derived>,
}

// SAFETY: it stands for a shared borrow of bytes.
unsafe impl Send for Input<'_> {}
// SAFETY: as above.
unsafe impl Sync for Input<'_> {}

impl<'a> Input<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], derived: Option<&'a Derived>) -> Self {
        Input { start: bytes.as_ptr(), size: bytes.len(), derived }
    }

    /// # Safety
    /// The bytes are valid for `'a`, and nothing writes them while a kernel that has the input runs.
    #[inline]
    pub unsafe fn from_raw(bytes: *const [u8]) -> Self {
        Input { start: bytes.cast(), size: bytes.len(), derived: None }
    }

    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.start
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// For use during one run of a kernel.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        // SAFETY: both constructors ensure that the bytes are valid, and stand still while a kernel runs.
        unsafe { std::slice::from_raw_parts(self.start, self.size) }
    }
}

/// Memory that a kernel's threads write, each to elements of its own.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    start: *mut u8,
    size: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for an exclusive borrow, and gives out only a raw pointer.
unsafe impl Send for Output<'_> {}
// SAFETY: as above.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    #[inline]
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Output { start: bytes.as_mut_ptr(), size: bytes.len(), borrow: PhantomData }
    }

    /// # Safety
    /// The bytes are valid for `'a`, and nothing else uses them while a kernel has the output.
    #[inline]
    pub unsafe fn from_raw(bytes: *mut [u8]) -> Self {
        Output { start: bytes.cast(), size: bytes.len(), borrow: PhantomData }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }
}

/// Forms made from one buffer's contents, such as packed weights. It lives and dies with those contents.
#[derive(Default)]
pub struct Derived {
    forms: Mutex<Vec<Form>>,
    is_eager: bool,
}

struct Form {
    key: Box<dyn Any + Send>,
    value: Option<Arc<dyn Any + Send + Sync>>,
}

impl Derived {
    /// More than this many forms of one buffer would cost more memory than they save time.
    const MAX_FORMS: usize = 4;

    /// For data that is sure to be used again.
    pub fn eager() -> Derived {
        Derived { is_eager: true, ..Derived::default() }
    }

    /// The form named by `key`. Unless eager, the first request gives `None`, so that data used once is never kept.
    pub fn get<K, V>(&self, key: &K, make: impl FnOnce() -> Option<V>) -> Option<Arc<V>>
    where
        K: Any + Send + Clone + PartialEq,
        V: Any + Send + Sync,
    {
        let is_wanted = |form: &Form| form.key.downcast_ref() == Some(key);
        let mut forms = self.forms.lock();
        match forms.iter().find(|form| is_wanted(form)) {
            Some(Form { value: Some(value), .. }) => return value.clone().downcast().ok(),
            Some(_) => {}
            None => {
                if forms.len() == Self::MAX_FORMS {
                    forms.remove(0);
                }
                forms.push(Form { key: Box::new(key.clone()), value: None });
                if !self.is_eager {
                    return None;
                }
            }
        }
        // `make` may use the thread pool, whose other tasks may come here too.
        drop(forms);
        let value = Arc::new(if self.is_eager { crate::memory::lasting(make) } else { make() }?);
        if let Some(form) = self.forms.lock().iter_mut().find(|form| is_wanted(form)) {
            form.value = Some(value.clone());
        }
        Some(value)
    }

    #[inline]
    pub fn clear(&mut self) {
        self.forms.get_mut().clear();
    }
}
