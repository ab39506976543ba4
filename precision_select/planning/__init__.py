"""From a product and its precision to steps. Pure: nothing here touches a device."""
