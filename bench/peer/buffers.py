"""Image kernels in OpenCV, as Bench.Programs.Buffers has them."""

import cv2
import numpy as np


def blur(frame):
    return cv2.GaussianBlur(frame, (3, 3), 0, borderType=cv2.BORDER_REPLICATE)


def sobel(frame):
    across = cv2.Sobel(frame, cv2.CV_32F, 1, 0, borderType=cv2.BORDER_REPLICATE)
    down = cv2.Sobel(frame, cv2.CV_32F, 0, 1, borderType=cv2.BORDER_REPLICATE)
    magnitude = cv2.magnitude(across, down)
    return cv2.convertScaleAbs(magnitude) if frame.dtype == np.uint8 else magnitude


def resize(frame):
    return cv2.resize(frame, (720, 405), interpolation=cv2.INTER_LINEAR)
