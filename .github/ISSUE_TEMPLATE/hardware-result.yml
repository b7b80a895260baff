name: Hardware result
description: Tell us how hf-anydevice did on a real device, whether it passed or not.
title: "Result: "
body:
  - type: input
    id: device
    attributes:
      label: Device and system
      placeholder: Apple M2 Pro, 16 GB, macOS 15.2
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of `hf-anydevice doctor`
      render: text
    validations:
      required: true
  - type: textarea
    id: result
    attributes:
      label: Conformance result
      description: >-
        Run `hf-anydevice conformance share`, which takes under ten minutes, and drop its JSON file here.
        It names no user, host or folder of yours.
    validations:
      required: true
  - type: textarea
    id: more
    attributes:
      label: Anything else
      description: The output of `hf-anydevice bench`, or a script that still goes wrong.
