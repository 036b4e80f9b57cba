# Every build and gate image. Nothing is pulled and nothing is run: kernelgate installs one of ci/locks/ under
# /opt/env, links its C library and shell into place, and imports that tree from scratch as ROOTFS. So the lock
# alone decides what the image holds. (COPY would write the gigabytes three times, where an import writes them once.)
ARG ROOTFS
FROM ${ROOTFS}
ENV PATH=/opt/env/bin NVIDIA_DRIVER_CAPABILITIES=compute,utility
