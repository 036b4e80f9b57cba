# Every build and gate image. There is no base image and no RUN step: kernelgate installs one of ci/locks/ under
# rootfs/opt/env and links its C library and shell into place, so the lock alone decides what the image holds.
FROM scratch
COPY rootfs/ /
ENV PATH=/opt/env/bin NVIDIA_DRIVER_CAPABILITIES=compute,utility
