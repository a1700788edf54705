"""Image kernels in OpenCV, as Bench.Programs.Buffers has them."""

import cv2
import numpy as np


def blur(frame, size):
    return cv2.GaussianBlur(frame, (size, size), 0, borderType=cv2.BORDER_REPLICATE)


def sobel(frame):
    across = cv2.Sobel(frame, cv2.CV_32F, 1, 0, borderType=cv2.BORDER_REPLICATE)
    down = cv2.Sobel(frame, cv2.CV_32F, 0, 1, borderType=cv2.BORDER_REPLICATE)
    magnitude = cv2.magnitude(across, down)
    return cv2.convertScaleAbs(magnitude) if frame.dtype == np.uint8 else magnitude


def resize(frame, height, width):
    return cv2.resize(frame, (width, height), interpolation=cv2.INTER_LINEAR)


def nv12_to_rgb(luma, chroma):
    return cv2.cvtColorTwoPlane(luma, chroma, cv2.COLOR_YUV2RGB_NV12)


def rgb_to_gray(frame):
    return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
