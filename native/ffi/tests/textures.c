// textures FILE. Plays an app that has a Vulkan 1.1 device with no features, and images of its own.

#include <vulkan/vulkan.h>

#include "check.h"

// Rows of 37 pixels are not a multiple of the copy alignment in any format.
enum { W = 37, H = 11, MOST_BYTES = W * H * 4 };

#define VK(call) CHECK((call) == VK_SUCCESS)

typedef struct {
  VkImage image;
  VkDeviceMemory memory;
  ex_cubecl_texture_t texture;
} image_t;

static VkInstance instance;
static VkPhysicalDevice physical;
static VkDevice device;
static VkQueue queue;
static VkCommandPool pool;
static VkBuffer staging;
static VkDeviceMemory staging_memory;
static uint8_t *staged;

static VkDeviceMemory allocate(VkMemoryRequirements needs, VkMemoryPropertyFlags flags) {
  VkPhysicalDeviceMemoryProperties properties;
  VkMemoryAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, .allocationSize = needs.size};
  VkDeviceMemory memory;
  vkGetPhysicalDeviceMemoryProperties(physical, &properties);
  while (!(needs.memoryTypeBits >> info.memoryTypeIndex & 1) ||
         (properties.memoryTypes[info.memoryTypeIndex].propertyFlags & flags) != flags) {
    CHECK(++info.memoryTypeIndex < properties.memoryTypeCount);
  }
  VK(vkAllocateMemory(device, &info, NULL, &memory));
  return memory;
}

static int open_vulkan(void) {
  VkApplicationInfo app = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_1};
  VkInstanceCreateInfo instance_info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &app};
  uint32_t count = 1;
  if (vkCreateInstance(&instance_info, NULL, &instance) || vkEnumeratePhysicalDevices(instance, &count, &physical) < 0 ||
      count == 0) {
    return 0;
  }
  VkDeviceQueueCreateInfo queue_info = {
      .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = (float[]){1}};
  VkDeviceCreateInfo device_info = {
      .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue_info};
  VK(vkCreateDevice(physical, &device_info, NULL, &device));
  vkGetDeviceQueue(device, 0, 0, &queue);
  VK(vkCreateCommandPool(device, &(VkCommandPoolCreateInfo){.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO}, NULL,
                         &pool));

  VkBufferCreateInfo buffer_info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                    .size = MOST_BYTES,
                                    .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  VkMemoryRequirements needs;
  VK(vkCreateBuffer(device, &buffer_info, NULL, &staging));
  vkGetBufferMemoryRequirements(device, staging, &needs);
  staging_memory = allocate(needs, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
  VK(vkBindBufferMemory(device, staging, staging_memory, 0));
  VK(vkMapMemory(device, staging_memory, 0, VK_WHOLE_SIZE, 0, (void **)&staged));
  return 1;
}

static void close_vulkan(void) {
  vkDestroyBuffer(device, staging, NULL);
  vkFreeMemory(device, staging_memory, NULL);
  vkDestroyCommandPool(device, pool, NULL);
  vkDestroyDevice(device, NULL);
  vkDestroyInstance(instance, NULL);
}

static VkCommandBuffer begin(void) {
  VkCommandBufferAllocateInfo info = {
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = pool, .commandBufferCount = 1};
  VkCommandBuffer commands;
  VK(vkAllocateCommandBuffers(device, &info, &commands));
  VK(vkBeginCommandBuffer(commands, &(VkCommandBufferBeginInfo){.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO}));
  return commands;
}

static void finish(VkCommandBuffer commands) {
  VkMemoryBarrier to_host = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_MEMORY_WRITE_BIT, VK_ACCESS_HOST_READ_BIT};
  VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
  vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &to_host, 0, NULL, 0,
                       NULL);
  VK(vkEndCommandBuffer(commands));
  VK(vkQueueSubmit(queue, 1, &info, VK_NULL_HANDLE));
  VK(vkQueueWaitIdle(queue));
}

static void change_layout(VkCommandBuffer commands, VkImage image, VkImageLayout from, VkImageLayout to) {
  VkImageMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
                                  .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                                  .dstAccessMask = VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT,
                                  .oldLayout = from,
                                  .newLayout = to,
                                  .image = image,
                                  .subresourceRange = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1}};
  vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_TRANSFER_BIT, 0, 0, NULL, 0, NULL, 1,
                       &barrier);
}

static VkBufferImageCopy whole(image_t image) {
  return (VkBufferImageCopy){.imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1},
                             .imageExtent = {image.texture.width, image.texture.height, 1}};
}

// With `pixels` it is ready to be read, and without them to be written.
static image_t new_image(uint32_t width, uint32_t height, ex_cubecl_pixel_format_t format, const uint8_t *pixels) {
  const VkFormat formats[] = {VK_FORMAT_R8_UNORM, VK_FORMAT_R8G8_UNORM, VK_FORMAT_R8G8B8A8_UNORM,
                              VK_FORMAT_B8G8R8A8_UNORM};
  VkImageCreateInfo info = {.sType = VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
                            .imageType = VK_IMAGE_TYPE_2D,
                            .format = formats[format],
                            .extent = {width, height, 1},
                            .mipLevels = 1,
                            .arrayLayers = 1,
                            .samples = VK_SAMPLE_COUNT_1_BIT,
                            .usage = VK_IMAGE_USAGE_TRANSFER_SRC_BIT | VK_IMAGE_USAGE_TRANSFER_DST_BIT};
  VkMemoryRequirements needs;
  image_t image;
  VK(vkCreateImage(device, &info, NULL, &image.image));
  vkGetImageMemoryRequirements(device, image.image, &needs);
  image.memory = allocate(needs, 0);
  image.texture = (ex_cubecl_texture_t){(uint64_t)image.image, width, height, format};
  VK(vkBindImageMemory(device, image.image, image.memory, 0));

  VkCommandBuffer commands = begin();
  change_layout(commands, image.image, VK_IMAGE_LAYOUT_UNDEFINED, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL);
  if (pixels) {
    VkBufferImageCopy region = whole(image);
    memcpy(staged, pixels, MOST_BYTES);
    vkCmdCopyBufferToImage(commands, staging, image.image, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL, 1, &region);
    change_layout(commands, image.image, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL, VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL);
  }
  finish(commands);
  return image;
}

static void destroy(image_t image) {
  vkDestroyImage(device, image.image, NULL);
  vkFreeMemory(device, image.memory, NULL);
}

// Leaves in `staged` the pixels of a new image that the library has filled from the buffer.
static void show(ex_cubecl_buffer_handle_t buffer, uint32_t width, uint32_t height, ex_cubecl_pixel_format_t format) {
  image_t image = new_image(width, height, format, NULL);
  VkBufferImageCopy region = whole(image);
  OK(ex_cubecl_texture_write(&image.texture, buffer));
  VkCommandBuffer commands = begin();
  change_layout(commands, image.image, VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL, VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL);
  memset(staged, 0, MOST_BYTES);
  vkCmdCopyImageToBuffer(commands, image.image, VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL, staging, 1, &region);
  finish(commands);
  destroy(image);
}

static uint8_t frame[MOST_BYTES];

static int clamp(int value, int size) { return value < 0 ? 0 : value >= size ? size - 1 : value; }

static void a_frame_goes_through_a_blur(ex_cubecl_pixel_format_t format, int channels) {
  image_t input = new_image(W, H, format, frame);
  ex_cubecl_buffer_handle_t pixels = ex_cubecl_buffer_zeros(SHAPE(H, W, channels), EX_CUBECL_DTYPE_U8, 1);
  size_t live, pooled;
  OK(ex_cubecl_texture_read(&input.texture, pixels));
  destroy(input);
  OK(ex_cubecl_kernel_run("gaussian_blur", &pixels, 1, pixels, NULL, 0));
  show(pixels, W, H, format);
  OK(ex_cubecl_memory(EX_CUBECL_DEVICE_CPU, &live, &pooled));
  CHECK(live < W * H);
  for (int at = 0; at < W * H * channels; at++) {
    int sum = 0, x = at / channels % W, y = at / channels / W;
    for (int dy = -1; dy <= 1; dy++) {
      for (int dx = -1; dx <= 1; dx++) {
        sum += (2 - abs(dx)) * (2 - abs(dy)) * frame[(clamp(y + dy, H) * W + clamp(x + dx, W)) * channels + at % channels];
      }
    }
    CHECK(abs(16 * staged[at] - sum) <= 8);
  }
  OK(ex_cubecl_buffer_free(pixels));
}

static void channels_are_reordered_dropped_and_scaled(void) {
  static float found[W * H * 3];
  image_t input = new_image(W, H, EX_CUBECL_PIXEL_BGRA8, frame);
  ex_cubecl_buffer_handle_t rgb = ex_cubecl_buffer_zeros(SHAPE(1, H, W, 3), EX_CUBECL_DTYPE_F32, 1);
  OK(ex_cubecl_texture_read(&input.texture, rgb));
  OK(ex_cubecl_buffer_read(rgb, (uint8_t *)found, sizeof found));
  show(rgb, W, H, EX_CUBECL_PIXEL_RGBA8);
  for (int at = 0; at < W * H * 3; at++) {
    int pixel = at / 3, original = frame[pixel * 4 + 2 - at % 3];
    CHECK((int)(found[at] * 255 + 0.5f) == original);
    CHECK(staged[pixel * 4 + at % 3] == original && staged[pixel * 4 + 3] == 255);
  }

  ex_cubecl_texture_t wrong = input.texture;
  ex_cubecl_buffer_handle_t words = ex_cubecl_buffer_zeros(SHAPE(H, W), EX_CUBECL_DTYPE_S32, 1);
  REFUSED(ex_cubecl_texture_read(NULL, rgb), "`texture` is null");
  CHECK(ex_cubecl_texture_read(&wrong, words) && last_error_has("u8 or f32"));
  wrong.format = EX_CUBECL_PIXEL_RG8;
  REFUSED(ex_cubecl_texture_read(&wrong, rgb), "expected a buffer of [11, 37, at most 2]");
  wrong.format = 4;
  REFUSED(ex_cubecl_texture_read(&wrong, rgb), "not a pixel format");
  REFUSED(ex_cubecl_gpu_unshare(), "in use");
  free_buffers(HANDLES(rgb, words));
  destroy(input);
}

// The kept file takes ids and an f32[8, 16], and gives probabilities of that shape.
static void a_frame_goes_through_a_program(const char *path) {
  float expected[8 * 16];
  image_t input = new_image(16, 8, EX_CUBECL_PIXEL_R8, frame);
  ex_cubecl_buffer_handle_t ids = ex_cubecl_buffer_zeros(SHAPE(8), EX_CUBECL_DTYPE_S32, 1);
  ex_cubecl_buffer_handle_t x = ex_cubecl_buffer_zeros(SHAPE(8, 16), EX_CUBECL_DTYPE_F32, 1);
  OK(ex_cubecl_texture_read(&input.texture, x));
  for (ex_cubecl_device_t where = EX_CUBECL_DEVICE_CPU; where <= EX_CUBECL_DEVICE_GPU; where++) {
    ex_cubecl_program_handle_t program = ex_cubecl_program_load(path, where);
    ex_cubecl_buffer_handle_t outputs[2] = {0, 0};
    OK(ex_cubecl_program_run(program, HANDLES(ids, x), outputs, 2));
    if (where == EX_CUBECL_DEVICE_CPU) OK(ex_cubecl_buffer_read(outputs[0], (uint8_t *)expected, sizeof expected));
    show(outputs[0], 16, 8, EX_CUBECL_PIXEL_R8);
    for (int at = 0; at < 8 * 16; at++) CHECK(abs(100 * staged[at] - (int)(expected[at] * 25500)) <= 52);
    free_buffers(outputs, 2);
    OK(ex_cubecl_program_free(program));
  }
  free_buffers(HANDLES(ids, x));
  destroy(input);
}

// The app keeps no handle, so nothing is in use, though the commands have hardly begun.
static void abandon_commands(void) {
  ex_cubecl_buffer_handle_t pixels = ex_cubecl_buffer_zeros(SHAPE(H, W, 3), EX_CUBECL_DTYPE_F32, 1);
  for (int count = 0; count < 50; count++) {
    OK(ex_cubecl_command_free(ex_cubecl_kernel_submit("gaussian_blur", &pixels, 1, pixels, NULL, 0)));
  }
  OK(ex_cubecl_buffer_free(pixels));
}

int main(int argc, char **argv) {
  CHECK(argc == 2);
  if (!open_vulkan()) return SKIPPED;
  for (size_t at = 0; at < sizeof frame; at++) frame[at] = (uint8_t)(at * at * 31 / 7);
  REFUSED(ex_cubecl_gpu_unshare(), "no GPU is shared");
  CHECK(ex_cubecl_gpu_share_vulkan(instance, physical, NULL, 0, 0) && last_error_has("null"));
  CHECK(ex_cubecl_gpu_share_vulkan(instance, physical, device, 99, 0) && last_error_has("no such compute queue"));
  OK(ex_cubecl_gpu_share_vulkan(instance, physical, device, 0, 0));
  REFUSED(ex_cubecl_gpu_share_vulkan(instance, physical, device, 0, 0), "already shared");

  a_frame_goes_through_a_blur(EX_CUBECL_PIXEL_RGBA8, 4);
  a_frame_goes_through_a_blur(EX_CUBECL_PIXEL_BGRA8, 4);
  a_frame_goes_through_a_blur(EX_CUBECL_PIXEL_RG8, 2);
  a_frame_goes_through_a_blur(EX_CUBECL_PIXEL_R8, 1);
  channels_are_reordered_dropped_and_scaled();
  a_frame_goes_through_a_program(argv[1]);

  abandon_commands();
  OK(ex_cubecl_gpu_unshare());
  close_vulkan();
}
