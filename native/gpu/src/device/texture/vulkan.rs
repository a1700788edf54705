//! An app's Vulkan device and images, as wgpu's.
//!
//! wgpu takes every feature that a physical device supports to be enabled, and the app may have enabled none. So
//! it is shown a bare Vulkan 1.1 device: the version is capped, and it is given no way to ask about features.

use std::ffi::c_void;

use ash::vk::{self, Handle};
use parking_lot::Mutex;
use wgpu::hal::{self, api::Vulkan};

use crate::device::transfer::driver_error;
use crate::error::require;
use crate::{Error, Gpu, on_deep_stack};

/// The driver's own function behind [`capped_properties`], which as a C callback can capture nothing.
static GET_PROPERTIES: Mutex<Option<vk::PFN_vkGetPhysicalDeviceProperties>> = Mutex::new(None);

/// The handles of an app's Vulkan objects.
#[derive(Clone, Copy, Debug)]
pub struct VulkanDevice {
    pub instance: u64,
    pub physical_device: u64,
    pub device: u64,
    pub queue_family: u32,
    pub queue_index: u32,
}

impl Gpu {
    /// Works on an app's device and queue, and destroys neither.
    ///
    /// # Safety
    /// The handles belong together, come from an instance made for Vulkan 1.1 or later, and outlive the result and
    /// its buffers. The device was made with that queue, which nothing else uses while a call here does.
    pub unsafe fn share_vulkan(shared: VulkanDevice) -> Result<Gpu, Error> {
        require(![shared.instance, shared.physical_device, shared.device].contains(&0), "a Vulkan handle is null")?;
        // SAFETY: no handle is null, and they belong together and outlive the device that wraps them.
        let (device, queue) = on_deep_stack(|| unsafe { wrap(shared) }).map_err(Error::Driver)??;
        Gpu::share(device, queue)
    }
}

/// # Safety
/// As for [`Gpu::share_vulkan`].
unsafe fn wrap(shared: VulkanDevice) -> Result<(wgpu::Device, wgpu::Queue), Error> {
    let (handle, physical_device) =
        (vk::Instance::from_raw(shared.instance), vk::PhysicalDevice::from_raw(shared.physical_device));
    // SAFETY: the handles are valid and outlive what is made of them, and the callbacks keep wgpu from destroying them.
    unsafe {
        let entry = ash::Entry::load().map_err(driver_error)?;
        let raw = ash::Instance::load(entry.static_fn(), handle);
        let version = raw.get_physical_device_properties(physical_device).api_version;
        require(version >= vk::API_VERSION_1_1, "the device must support Vulkan 1.1")?;
        let families = raw.get_physical_device_queue_family_properties(physical_device);
        let computes = |family: &vk::QueueFamilyProperties| {
            family.queue_flags.contains(vk::QueueFlags::COMPUTE) && shared.queue_index < family.queue_count
        };
        require(
            families.get(shared.queue_family as usize).is_some_and(computes),
            "the device has no such compute queue",
        )?;
        let raw_device = ash::Device::load(raw.fp_v1_0(), vk::Device::from_raw(shared.device));

        *GET_PROPERTIES.lock() = Some(raw.fp_v1_0().get_physical_device_properties);
        let load = |name: &std::ffi::CStr| match entry.get_instance_proc_addr(handle, name.as_ptr()) {
            _ if name == c"vkGetPhysicalDeviceProperties" => capped_properties as *const c_void,
            function => function.map_or(std::ptr::null(), |function| function as *const c_void),
        };
        let capped = ash::Instance::load_with(load, handle);
        let (flags, budget) = (wgpu::InstanceFlags::empty(), Default::default());
        let instance = hal::vulkan::Instance::from_raw(
            entry,
            capped,
            vk::API_VERSION_1_1,
            0,
            None,
            vec![],
            flags,
            budget,
            false,
            keep(),
        )
        .map_err(driver_error)?;
        let exposed =
            instance.expose_adapter(physical_device).ok_or_else(|| driver_error("wgpu cannot use the device"))?;
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("excubecl"),
            required_limits: exposed.capabilities.limits.clone(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let wgpu::DeviceDescriptor {
            required_features: features, required_limits: limits, memory_hints: hints, ..
        } = &descriptor;
        let VulkanDevice { queue_family, queue_index, .. } = shared;
        let open = exposed.adapter.device_from_raw(
            raw_device,
            keep(),
            &[],
            *features,
            limits,
            hints,
            queue_family,
            queue_index,
        );
        let open = open.map_err(driver_error)?;
        let adapter = wgpu::Instance::from_hal::<Vulkan>(instance).create_adapter_from_hal(exposed);
        adapter.create_device_from_hal(open, &descriptor).map_err(driver_error)
    }
}

unsafe extern "system" fn capped_properties(device: vk::PhysicalDevice, properties: *mut vk::PhysicalDeviceProperties) {
    if let Some(get) = *GET_PROPERTIES.lock() {
        // SAFETY: the arguments are those of the function that this one stands in for.
        unsafe {
            get(device, properties);
            (*properties).api_version = vk::API_VERSION_1_1;
        }
    }
}

/// # Safety
/// `image` is a `VkImage` of this device that fits the descriptor, is in `state`, and outlives its uses.
pub(super) unsafe fn import(
    device: &wgpu::Device,
    image: u64,
    descriptor: &wgpu::TextureDescriptor,
    state: wgpu::TextureUses,
) -> Result<wgpu::Texture, Error> {
    let for_hal = hal::TextureDescriptor {
        label: None,
        size: descriptor.size,
        mip_level_count: descriptor.mip_level_count,
        sample_count: descriptor.sample_count,
        dimension: descriptor.dimension,
        format: descriptor.format,
        usage: state,
        memory_flags: hal::MemoryFlags::empty(),
        view_formats: Vec::new(),
    };
    // SAFETY: the image is this device's, and is as described. wgpu frees neither the image nor its memory.
    unsafe {
        let raw = device.as_hal::<Vulkan>().ok_or_else(|| Error::Invalid("the GPU is not a Vulkan device".into()))?;
        let texture =
            raw.texture_from_raw(vk::Image::from_raw(image), &for_hal, keep(), hal::vulkan::TextureMemory::External);
        Ok(device.create_texture_from_hal::<Vulkan>(texture, descriptor, state))
    }
}

/// Given a callback, wgpu calls that instead of destroying the object.
fn keep() -> Option<hal::DropCallback> {
    Some(Box::new(|| {}))
}
